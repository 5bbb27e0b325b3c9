"""The prompt text of Memory Maze. None of it reveals the map."""

import math

from fairgrid.worlds.base import Camera, State
from fairgrid.worlds.maze import rules
from fairgrid.worlds.maze.state import get_heading, get_target_color
from fairgrid.worlds.narrator import Narrator

_STUCK_SPEED = 0.25  # metres per second; at 4 Hz, even the first step from rest averages more


class MazeNarrator(Narrator):
    """The instructions, status and feedback for one maze size and camera."""

    def __init__(self, size: int, top_camera: bool) -> None:
        self.size, self.top_camera = size, top_camera

    def get_instructions(self) -> str:
        view = "from above, with a red ear on your right" if self.top_camera else "in the first person"
        return (
            f"You are in a {self.size}x{self.size} maze, which you see {view}. "
            f"It holds {rules.SIZES[self.size].landmark_count} landmarks: coloured balls, "
            "each in its own room. "
            "The border of the picture has the colour of the landmark to find. "
            "Touching that one scores 1 and names the next; touching any other does nothing. "
            "The walls and landmarks never move, so remember the way. "
            "Score as much as you can before time runs out.\n"
            "forward rolls ahead; left and right turn; forward_left and forward_right roll and turn at once; "
            "noop coasts. At the usual four actions a second, an action rolls up to a quarter of a "
            "corridor's width and turns about 18 degrees."
        )

    def get_status(self, state: State) -> dict[str, str]:
        return {"Mission": f"find the {get_target_color(state)} landmark", "Score": str(state["score"])}

    def describe_transition(self, before: State, action: int, after: State) -> str:
        if after["score"] > before["score"]:
            return f"reached the {get_target_color(before)} landmark"
        rolling, steering = rules.CONTROLS[rules.ACTIONS[action]]
        speed = math.dist(before["qpos"][:2], after["qpos"][:2]) / (after["substeps"] * rules.TIMESTEP)
        parts = []
        if rolling:
            parts.append("moved forward" if speed > _STUCK_SPEED else "barely moved")
        if steering:
            parts.append(f"turned {'left' if get_heading(after) > get_heading(before) else 'right'}")
        return " and ".join(parts) or "waited"

    def make_egocentric(self, camera: Camera | None) -> Narrator:
        return self  # maze observations are already egocentric
