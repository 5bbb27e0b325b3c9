"""The prompt text of RoboCourier."""

from fairgrid.worlds.base import SUCCESS, State
from fairgrid.worlds.courier.rules import STAY
from fairgrid.worlds.courier.schema import CourierArguments, get_untimed_outcome
from fairgrid.worlds.narrator import Narrator

MISSION = "fetch the package and deliver it to the dropoff before the battery runs out"
MAX_DESCRIPTION_LENGTH = 400

_ACTION_DESCRIPTIONS = {
    "up": "move one cell up (y - 1)",
    "down": "move one cell down (y + 1)",
    "left": "move one cell left (x - 1)",
    "right": "move one cell right (x + 1)",
    "stay": "stay where you are",
}


class CourierNarrator(Narrator):
    """The instructions, status, feedback and text observations for one set of arguments."""

    renders_lazily = True

    def __init__(self, arguments: CourierArguments, actions: tuple[str, ...]) -> None:
        self.arguments, self.actions = arguments, actions

    def get_instructions(self) -> str:
        arguments, size = self.arguments, self.arguments.grid_size
        effects = "\n".join(f"- {action}: {_ACTION_DESCRIPTIONS[action]}" for action in self.actions)
        return (
            f"You control a courier robot on a {size} x {size} grid with no obstacles. In a picture you are "
            "the blue robot, the package is a brown box, the dropoff is a green house, the charger is a "
            "yellow cell with a lightning bolt, and the bar under the grid is your battery.\n\n"
            "Moving onto the package picks it up, and moving onto the dropoff with it completes the mission. "
            "Every action uses one unit of battery, even against the edge of the grid. Moving onto the "
            f"charger refills the battery to {arguments.battery_max}. If the battery reaches 0 the mission "
            "fails at once, even on the charger or the dropoff.\n\n"
            f"Each action costs {arguments.step_cost:g}, a delivery pays {arguments.delivery_reward:g}, and "
            f"an empty battery costs {arguments.battery_fail_penalty:g}.\n\n"
            f"Actions:\n{effects}"
        )

    def get_status(self, state: State) -> dict[str, str]:
        return {
            "Mission": MISSION,
            "Battery": f"{state['battery']} of {state['battery_max']}",
            "Carrying": "the package" if state["has_package"] else "nothing",
        }

    def describe_transition(self, before: State, action: int, after: State) -> str:
        if outcome := get_untimed_outcome(after):
            return "delivered the package" if outcome & SUCCESS else "the battery ran out"
        if after["robot"] == before["robot"]:
            return "stayed" if action == STAY else "blocked by the edge"
        if after["has_package"] != before["has_package"]:
            return "picked up the package"
        return "recharged" if after["robot"] == after["charger"] else "moved"

    def describe(self, state: State) -> str:
        last = state["grid_size"] - 1
        package = state["robot"] if state["has_package"] else state["pickup"]
        positions = {"You": state["robot"], "Package": package}
        positions |= {"Dropoff": state["dropoff"], "Charger": state["charger"]}
        header = f"Positions are (x, y), from (0, 0) at the top left to ({last}, {last}) at the bottom right."
        fields = {label: f"({x}, {y})" for label, (x, y) in positions.items()} | self.get_status(state)
        return "\n".join([header, *(f"{label}: {value}" for label, value in fields.items())])
