"""Local models

The model plays the first four turns of DoorKey validation tasks with `--hf --choose`. The baseline is a plain
`transformers` loop over the first quarter of the first turn's prompts, and needs one forward pass per action
name to compute the same probabilities. A single pass is a lower bound for any unbatched loop; it cannot score
a name of two tokens, such as `pickup`. Times are CPU seconds per prompt, in float32 on one thread, excluding
model loading. SmolVLM's image splitting is disabled. The first turn is also shown alone, because no image or
prefix is cached then.
"""

import sys
import time

import numpy as np
import torch
import transformers
from timing import print_section, print_table

import fairgrid

TURNS = 4
MODELS = {  # name -> batch size, processor options, and the prefix of a reply
    "SmolLM2-135M-Instruct": (8, None, ""),
    "SmolVLM-256M-Instruct": (4, {"do_image_splitting": False}, " "),
}


def run_fairgrid(name, task_count, options):
    """Return the first turn's prompts and canonical probabilities, and each turn's seconds per prompt."""
    model = fairgrid.LocalModel(name, choose=True, processor_options=options, device="cpu")
    prompting = fairgrid.Prompting(choose=True, text_only=not model.sees_pictures)
    dialogues = [fairgrid.Dialogue(split="validation", prompting=prompting) for _ in range(task_count)]
    for index, dialogue in enumerate(dialogues):
        dialogue.reset(index=index)
    turns, rng = [], np.random.default_rng(0)
    for _ in range(TURNS):
        prompts, start = [dialogue.prompt() for dialogue in dialogues], time.process_time()
        probabilities = [reply.probabilities for reply in model.generate_replies(prompts)]
        turns.append((prompts, probabilities, (time.process_time() - start) / task_count))
        for dialogue, row in zip(dialogues, probabilities, strict=True):
            dialogue.step(str(rng.choice([*prompts[0].actions, ""], p=row)))
    inputs, names = model.runner.chat.encode_for_scoring(turns[0][0])
    with torch.no_grad():
        scores = model.runner._passes.score_names(inputs, names[0]._replace(aliases=()))
    return turns[0][0], scores.softmax(1).tolist(), [seconds for _, _, seconds in turns]


@torch.inference_mode()
def run_baseline(name, prompts, options, reply_prefix):
    """Return each prompt's action probabilities, and the seconds of one forward pass."""
    auto_class = transformers.AutoModelForImageTextToText if options else transformers.AutoModelForCausalLM
    model, processor = (
        auto_class.from_pretrained(name, dtype="float32"),
        transformers.AutoProcessor.from_pretrained(name),
    )
    tokenizer, probabilities, start = getattr(processor, "tokenizer", processor), [], time.process_time()
    for prompt in prompts:
        text = processor.apply_chat_template(
            prompt.messages("transformers"), add_generation_prompt=True, tokenize=False
        )
        image_inputs = {"images": [prompt.images], **options} if options else {}
        scores = []
        for action in prompt.actions:
            tokens = tokenizer.encode(reply_prefix + action, add_special_tokens=False)
            logits = model(
                **processor(text=[text + reply_prefix + action], **image_inputs, return_tensors="pt")
            ).logits
            scores.append(logits[0, -len(tokens) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens].sum())
        probabilities.append(torch.stack(scores).softmax(0).tolist())
    return probabilities, (time.process_time() - start) / (len(prompts) * len(prompts[0].actions))


def iter_rows(short_name):
    name, (task_count, options, reply_prefix) = f"HuggingFaceTB/{short_name}", MODELS[short_name]
    prompts, actual, seconds = run_fairgrid(name, task_count, options)
    compared_count = task_count // 4
    expected, pass_seconds = run_baseline(name, prompts[:compared_count], options, reply_prefix)
    np.testing.assert_allclose(actual[:compared_count], expected, atol=1e-3)
    for turns, cost in ("1", seconds[0]), (f"1 to {TURNS}", np.mean(seconds)):
        peers = pass_seconds * len(prompts[0].actions), pass_seconds
        yield (
            short_name,
            task_count,
            turns,
            f"{cost:.2f}",
            *(f"{peer:.2f} ({peer / cost:.1f}×)" for peer in peers),
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_section(__doc__)
    print_table(
        ["Model", "Batch", "Turns", "fairgrid", "Plain loop", "A single pass"],
        [row for name in sys.argv[1:] or MODELS for row in iter_rows(name)],
    )
