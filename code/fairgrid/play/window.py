"""Keyboard play in a pygame window."""

import os
from collections.abc import Iterator
from typing import Any

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")

import pygame

from fairgrid.errors import MissingDependencyError
from fairgrid.play.env import TaskEnv

_MIN_IMAGE_SIZE, _LINE_HEIGHT, _MARGIN = 448, 20, 8
_BACKGROUND_COLOR, _TEXT_COLOR, _HELP_COLOR = (24, 24, 28), (235, 235, 235), (150, 150, 160)
_COMMANDS = "backspace: again   n: next task   escape: quit"


class _KeyboardGame:
    def __init__(self, env: TaskEnv, reset_options: dict[str, Any], seed: int | None) -> None:
        self.env = env
        self.font = pygame.font.Font(None, 20)
        self.start_episode(seed=seed, options=reset_options)

    def start_episode(self, **arguments: Any) -> None:
        self.env.reset(**arguments)
        self.reward, self.result_text = 0.0, ""

    def handle_keys(self, held_keys: set[str]) -> None:
        """Apply the action of the longest key combination contained in `held_keys`."""
        world, keyboard = self.env.world, self.env.world.spec.keyboard
        matches = [chord for chord in keyboard.keys if held_keys.issuperset(chord.split("+"))]
        action = keyboard.keys[max(matches, key=lambda chord: chord.count("+"))] if matches else None
        if self.result_text or (action not in world.actions and not keyboard.frames_per_second):
            return
        step = self.env.step(world.actions.index(action)) if action in world.actions else self.env.skip()
        _, reward, terminated, truncated, info = step
        self.reward += reward
        if terminated or truncated:
            self.result_text = "Success" if info["success"] else "Failed"
            print(f"{info['task_id'][:12]}: {self.result_text.lower()}, reward {self.reward:.3f}", flush=True)

    def _wrap_text(self, paragraphs: list[str], window_width: int) -> Iterator[str]:
        for paragraph in paragraphs:
            line = ""
            for word in paragraph.replace("\0", "").split(" "):
                if line and self.font.size(f"{line} {word}")[0] > window_width - 2 * _MARGIN:
                    yield line
                    line = ""
                line = f"{line} {word}".lstrip()
            yield line

    def draw(self) -> None:
        env, world = self.env, self.env.world
        frame, state = env.render(), env.get_state()
        surface = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        surface = pygame.transform.scale_by(surface, max(1, _MIN_IMAGE_SIZE // max(frame.shape[:2])))
        width = max(surface.get_width(), _MIN_IMAGE_SIZE)
        keys = [f"{key}: {name}" for key, name in world.spec.keyboard.keys.items() if name in world.actions]
        status = [f"{label}: {value}" for label, value in world.narrator.get_status(state).items()]
        progress = f"Step {state['step_count']} of {state['max_steps']}"
        status.append(f"{progress}   Reward {self.reward:.3f}   {self.result_text}")
        lines = [(line, _TEXT_COLOR) for line in self._wrap_text(status, width)]
        lines += [(line, _HELP_COLOR) for line in self._wrap_text(["   ".join(keys), _COMMANDS], width)]
        size = width, surface.get_height() + len(lines) * _LINE_HEIGHT + 2 * _MARGIN
        screen = pygame.display.get_surface()
        if screen is None or screen.get_size() != size:
            screen = pygame.display.set_mode(size)
        pygame.display.set_caption(f"fairgrid {env.task_id[:12]}")
        screen.fill(_BACKGROUND_COLOR)
        screen.blit(surface, ((width - surface.get_width()) // 2, 0))
        for line_index, (line, color) in enumerate(lines):
            top = surface.get_height() + _MARGIN + line_index * _LINE_HEIGHT
            screen.blit(self.font.render(line, True, color), (_MARGIN, top))
        pygame.display.flip()


def play_in_window(env: TaskEnv, task_id: str | None = None, seed: int | None = None) -> None:
    """Run the keyboard game until its window is closed, and print the result of each finished episode."""
    try:
        pygame.display.init()
    except pygame.error as error:
        raise MissingDependencyError(f"cannot open a window: {error}") from error
    try:
        if pygame.display.get_driver() in ("offscreen", "dummy") and not os.environ.get("SDL_VIDEODRIVER"):
            raise MissingDependencyError("cannot open a window: no display; `fairgrid show` needs none")
        pygame.font.init()
        _run_event_loop(_KeyboardGame(env, {"task_id": task_id} if task_id else {}, seed))
    finally:
        pygame.quit()


def _run_event_loop(game: _KeyboardGame) -> None:
    frame_rate, clock = game.env.world.spec.keyboard.frames_per_second, pygame.time.Clock()
    held_keys: set[str] = set()
    while True:
        game.draw()
        pressed_keys = set()  # a key may be pressed and released between two frames
        for event in pygame.event.get() if frame_rate else [pygame.event.wait(), *pygame.event.get()]:
            key = pygame.key.name(event.key) if event.type in (pygame.KEYDOWN, pygame.KEYUP) else ""
            if event.type == pygame.QUIT or key == "escape":
                return
            if event.type != pygame.KEYDOWN:
                held_keys.discard(key)
            elif key == "backspace":
                game.start_episode(options={"task_id": game.env.task_id})
            elif key == "n":
                game.start_episode()
            elif frame_rate:
                held_keys.add(key)
                pressed_keys.add(key)
            else:
                game.handle_keys({key})
        if frame_rate:
            game.handle_keys(held_keys | pressed_keys)
            clock.tick(frame_rate)
