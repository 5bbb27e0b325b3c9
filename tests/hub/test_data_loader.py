"""Rows reach a PyTorch DataLoader intact through worker processes."""

import pytest

from hub.users import SubprocessRunner

SCRIPT = """
import hashlib, sys
import fairgrid
from torch.utils.data import DataLoader

if __name__ == "__main__":
    for streaming in (False, True):
        rows = fairgrid.load_dataset(split="validation", streaming=streaming)
        tensors = rows.select_columns(["image", "metadata"]).with_format("torch")
        task_ids = []
        for batch in DataLoader(tensors, 16, num_workers=2, multiprocessing_context=sys.argv[1]):
            for image, expected in zip(batch["image"], batch["metadata"]["image_sha256"], strict=True):
                assert hashlib.sha256(image.permute(1, 2, 0).numpy().tobytes()).hexdigest() == expected
            task_ids += batch["metadata"]["task_id"]
        print(len(task_ids), len(set(task_ids)))
"""


@pytest.mark.needs("torch")
@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_loader_workers_yield_each_task_once_with_its_image(tmp_path, start_method):
    (tmp_path / "train.py").write_text(SCRIPT)
    assert SubprocessRunner(tmp_path).python("train.py", start_method).stdout.splitlines() == ["256 256"] * 2
