"""The `Narrator` of MiniGrid worlds."""

from fairgrid.worlds.base import Camera, State
from fairgrid.worlds.grid import text, view_text
from fairgrid.worlds.narrator import Narrator


class GridNarrator(Narrator):
    """Describes the full board. `verbs` are the mission verbs that the world can have."""

    renders_lazily = True

    def __init__(
        self, actions: tuple[str, ...], native_actions: tuple[int, ...], verbs: tuple[str, ...] = ()
    ) -> None:
        self.actions, self.native_actions, self.verbs = actions, native_actions, verbs

    def get_instructions(self) -> str:
        return self._format_instructions(text.BOARD_VIEW_TEXT)

    def _format_instructions(self, view_description: str) -> str:
        names = {action: self.get_action_name(action) for action in self.actions}
        return text.format_instructions(view_description, names, self.verbs)

    def get_status(self, state: State) -> dict[str, str]:
        return text.get_status(state)

    def describe_transition(self, before: State, action: int, after: State) -> str:
        return text.describe_transition(before, self.native_actions[action], after)

    def describe(self, state: State) -> str:
        return text.describe_state(state)

    def make_egocentric(self, camera: Camera | None) -> Narrator:
        return _EgocentricNarrator(self, camera) if camera else super().make_egocentric(camera)

    def make_balrog(self, camera: Camera | None) -> Narrator:
        return _BalrogNarrator(self, camera) if camera else super().make_balrog(camera)


class _EgocentricNarrator(GridNarrator):
    def __init__(self, narrator: GridNarrator, camera: Camera) -> None:
        super().__init__(narrator.actions, narrator.native_actions, narrator.verbs)
        self._camera = camera

    def get_instructions(self) -> str:
        return self._format_instructions(view_text.EGOCENTRIC_VIEW_TEXT)

    def describe(self, state: State) -> str:
        return view_text.format_map(self._camera.observe(state).tolist())


class _BalrogNarrator(_EgocentricNarrator):
    def get_instructions(self) -> str:
        return self._format_instructions(view_text.LIST_VIEW_TEXT)

    def get_action_name(self, action: str) -> str:
        return view_text.BALROG_NAMES.get(action, action)

    def get_status(self, state: State) -> dict[str, str]:
        return {"Mission": state["mission"]}

    def describe(self, state: State) -> str:
        return f"Mission: {state['mission']}\n{view_text.format_list(self._camera.observe(state).tolist())}"
