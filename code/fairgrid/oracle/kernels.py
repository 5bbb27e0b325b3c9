"""Compiled dynamic programming kernels. `step` is always the number of actions already taken."""

from typing import NamedTuple

import numpy as np

from fairgrid.worlds.base import SUCCESS, TRUNCATED
from fairgrid.worlds.compiled import compile_inline, compile_kernel

NO_WIN = -1  # the distance of a state from which success is unreachable
ROUNDING_TOLERANCE = 1e-12  # relative tolerance for ties, far above floating-point error


class Values(NamedTuple):
    """A value function over a graph. If `table` is empty, values are computed from distances."""

    successor: np.ndarray
    reward: np.ndarray
    outcome: np.ndarray
    distance: np.ndarray
    wins: np.ndarray  # [max_steps + 1]: the success reward, by the number of actions taken
    discounts: np.ndarray  # gamma to the power of the index
    table: np.ndarray  # [actions left, node]; the last row also stands for all later ones
    gamma: float
    largest_reward: float  # rewards of both signs may cancel, leaving an error relative to their size


class LabelArrays(NamedTuple):
    """The outputs of `label_episodes`: per step, except `outcome` and `length`, which are per episode."""

    step_count: np.ndarray
    node: np.ndarray
    distance: np.ndarray
    reward: np.ndarray
    value: np.ndarray
    q_value: np.ndarray
    advantage: np.ndarray
    decisive: np.ndarray
    outcome: np.ndarray
    length: np.ndarray


@compile_kernel
def compute_distances(
    successor: np.ndarray, outcome: np.ndarray, distance: np.ndarray, links: np.ndarray, scratch: np.ndarray
) -> None:
    """Run a backward BFS from success. `links` has one entry per edge; `scratch` is [2, nodes]."""
    nodes, actions = len(successor), successor.shape[1] - 1
    last_edge, queue = scratch[0], scratch[1]
    for node in range(nodes):
        last_edge[node], distance[node] = -1, NO_WIN
    head = tail = 0
    for node in range(nodes):
        if outcome[node] & SUCCESS:
            distance[node], queue[tail] = 0, node
            tail += 1
        for action in range(actions):
            child = successor[node, action]
            if child != node:
                links[node * actions + action], last_edge[child] = last_edge[child], node * actions + action
    while head < tail:
        child = queue[head]
        head += 1
        edge = last_edge[child]
        while edge >= 0:
            parent = edge // actions
            if distance[parent] == NO_WIN:
                distance[parent], queue[tail] = distance[child] + 1, parent
                tail += 1
            edge = links[edge]


@compile_kernel
def build_bfs_tree(
    successor: np.ndarray,
    roots: np.ndarray,
    order: np.ndarray,
    depth: np.ndarray,
    link: np.ndarray,
    origin: np.ndarray,
) -> int:
    """Run a BFS from all `roots` at once, and return the number of nodes written to `order`."""
    replies, head, tail = successor.shape[1], 0, 0
    for node in range(len(depth)):
        depth[node] = -1
    for index in range(len(roots)):
        root = roots[index]
        if depth[root] < 0:
            depth[root], link[root], origin[root], order[tail] = 0, -1, index, root
            tail += 1
    while head < tail:
        node = order[head]
        head += 1
        for reply in range(replies):
            child = successor[node, reply]
            if depth[child] < 0:
                depth[child], link[child] = depth[node] + 1, node * replies + reply
                origin[child], order[tail] = origin[node], child
                tail += 1
    return tail


@compile_inline
def _get_win_value(values: Values, actions: int, step: int) -> float:
    if actions < 1 or step + actions >= len(values.wins):
        return 0.0
    return values.discounts[actions - 1] * values.wins[step + actions]


@compile_inline
def _get_reward(values: Values, node: int, action: int, win_reward: float) -> float:
    # Unsigned indices avoid Numba's negative-index check on each edge.
    edge = np.uint64(node), np.uint64(action)
    is_success = values.outcome[np.uint64(values.successor[edge])] & SUCCESS
    return values.reward[edge] + (win_reward if is_success else 0.0)


@compile_inline
def _get_table_row(values: Values, step: int) -> int:
    return min(len(values.wins) - 1 - step, len(values.table) - 1)


@compile_inline
def _compute_backup(
    values: Values, node: int, action: int, win_reward: float, next_values: np.ndarray
) -> float:
    child = np.uint64(values.successor[np.uint64(node), np.uint64(action)])
    return _get_reward(values, node, action, win_reward) + values.gamma * next_values[child]


@compile_inline
def _get_value(values: Values, node: int, step: int) -> float:
    if len(values.table):
        return values.table[_get_table_row(values, step), node]
    return _get_win_value(values, values.distance[node], step)


@compile_inline
def _get_q_value(values: Values, node: int, step: int, action: int) -> float:
    """Return Q for a non-terminal `node`."""
    if len(values.table):
        next_values = values.table[_get_table_row(values, step + 1)]
        return _compute_backup(values, node, action, values.wins[step + 1], next_values)
    return _get_win_value(values, values.distance[values.successor[node, action]] + 1, step)


@compile_inline
def _compute_advantage(values: Values, q_value: float, value: float) -> float:
    size = max(abs(q_value), abs(value), values.largest_reward)
    return 0.0 if abs(q_value - value) <= ROUNDING_TOLERANCE * size else q_value - value


@compile_kernel
def fill_values(
    values: Values,
    nodes: np.ndarray,
    steps: np.ndarray,
    value: np.ndarray,
    q: np.ndarray,
    advantages: np.ndarray,
) -> None:
    """Fill `value`, and all columns of `q` and `advantages`. Rows of ended episodes stay 0."""
    for row in range(len(nodes)):
        node, step = nodes[row], steps[row]
        if not values.outcome[node] and step + 1 < len(values.wins):
            value[row] = _get_value(values, node, step)
            for action in range(q.shape[1]):
                q[row, action] = _get_q_value(values, node, step, action)
                advantages[row, action] = _compute_advantage(values, q[row, action], value[row])


@compile_kernel
def fill_optimal(values: Values, is_stationary: bool) -> int:
    """Fill a zeroed table with V*, and return the rows used: fewer if stationary values converge."""
    table, horizon = values.table, len(values.wins) - 1
    for remaining in range(1, horizon + 1):
        next_values, row = table[remaining - 1], table[remaining]
        win_reward, changed = values.wins[horizon - remaining + 1], False
        for node in range(np.uint64(len(row))):
            if not values.outcome[node]:
                best = -np.inf
                for action in range(values.successor.shape[1] - 1):
                    best = max(best, _compute_backup(values, node, action, win_reward, next_values))
                row[node] = best
                changed |= best != next_values[node]
        if is_stationary and not changed:
            return remaining
    return horizon + 1


@compile_kernel
def fill_expected(values: Values, nodes: np.ndarray, step: int, probabilities: np.ndarray) -> None:
    """Fill the table at `step` for `nodes`, from its entries one step later."""
    current_values = values.table[_get_table_row(values, step)]
    next_values = values.table[_get_table_row(values, step + 1)]
    win_reward = values.wins[step + 1]
    for row in range(np.uint64(len(nodes))):
        node, total = nodes[row], 0.0
        for action in range(np.uint64(probabilities.shape[1])):
            if probabilities[row, action] != 0:  # an action that is never taken may lead to a NaN
                q_value = _compute_backup(values, node, action, win_reward, next_values)
                total += probabilities[row, action] * q_value
        current_values[np.uint64(node)] = total


@compile_kernel
def fill_stationary(
    values: Values, probabilities: np.ndarray, rewards: np.ndarray, win_probabilities: np.ndarray
) -> None:
    """Fill a zeroed table for a stationary policy. The last two arguments are scratch arrays [nodes]."""
    table, successor, horizon = values.table, values.successor, len(values.wins) - 1
    node_count, action_count = np.uint64(len(successor)), np.uint64(probabilities.shape[1])
    for node in range(node_count):
        rewards[node] = win_probabilities[node] = 0
        for action in range(action_count):
            if not values.outcome[node]:
                is_success = values.outcome[successor[node, action]] & SUCCESS != 0
                rewards[node] += probabilities[node, action] * values.reward[node, action]
                win_probabilities[node] += probabilities[node, action] * is_success
    for remaining in range(1, horizon + 1):
        next_values, row = table[remaining - 1], table[remaining]
        win_reward = values.wins[horizon - remaining + 1]
        for node in range(node_count):  # a terminal node is absorbing, so its value stays 0
            total = 0.0
            for action in range(action_count):
                total += probabilities[node, action] * next_values[np.uint32(successor[node, action])]
            row[node] = rewards[node] + win_probabilities[node] * win_reward + values.gamma * total


@compile_kernel
def sample_stationary(
    successor: np.ndarray,
    outcome: np.ndarray,
    probabilities: np.ndarray,
    roots: np.ndarray,
    first_steps: np.ndarray,
    draws: np.ndarray,
    actions: np.ndarray,
) -> None:
    """Fill `actions` [episodes, steps] until each episode ends, by inverse transform sampling of `draws`."""
    for episode in range(len(roots)):
        node = roots[episode]
        for step in range(first_steps[episode], draws.shape[1]):
            if outcome[node]:
                break
            total, cumulative, action = 0.0, 0.0, 0
            for reply in range(probabilities.shape[1]):
                total += probabilities[node, reply]
            for reply in range(probabilities.shape[1] - 1):
                cumulative += probabilities[node, reply]
                action += cumulative <= draws[episode, step] * total
            actions[episode, step], node = action, successor[node, action]


@compile_kernel
def propagate_visits(
    values: Values,
    nodes: np.ndarray,
    step: int,
    probabilities: np.ndarray,
    discount: float,
    visits: np.ndarray,
    next_visits: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Advance the `visits` of `nodes` by a step, adding visits * probability * advantage to `gradient`."""
    current_values = values.table[_get_table_row(values, step)]
    next_values = values.table[_get_table_row(values, step + 1)]
    win_reward = values.wins[step + 1]
    for row in range(np.uint64(len(nodes))):
        node = nodes[row]
        for action in range(np.uint64(probabilities.shape[1])):
            flow = visits[np.uint64(node)] * probabilities[row, action]
            if flow != 0:
                q_value = _compute_backup(values, node, action, win_reward, next_values)
                edge = np.uint64(node), action
                gradient[edge] += flow * _compute_advantage(values, q_value, current_values[edge[0]])
                next_visits[np.uint64(values.successor[edge])] += discount * flow


@compile_kernel
def step_rollouts(
    values: Values,
    step: int,
    active: np.ndarray,
    cdfs: np.ndarray,
    rows: np.ndarray,
    draws: np.ndarray,
    nodes: np.ndarray,
    first_steps: np.ndarray,
    returns: np.ndarray,
) -> int:
    """Step the rollouts in `active`, compact it to those that continue, and return their count."""
    # `cdfs[rows[node]]` is the cumulative action distribution of `node`.
    win_reward, active_count = values.wins[step + 1], 0
    for index in range(len(active)):
        rollout = active[index]
        node, action = nodes[rollout], 0
        cdf = cdfs[rows[node]]
        for reply in range(len(cdf) - 1):
            action += cdf[reply] <= draws[index] * cdf[-1]
        reward = _get_reward(values, node, action, win_reward)
        if reward != 0:
            returns[rollout] += reward * values.gamma ** float(step - first_steps[rollout])
        nodes[rollout], active[active_count] = values.successor[node, action], rollout
        active_count += values.outcome[nodes[rollout]] == 0
    return active_count


@compile_kernel
def fill_epsilon_optimal(
    optimal: Values, nodes: np.ndarray, step: int, epsilon: float, out: np.ndarray
) -> None:
    """Fill `out` with `epsilon` spread over all actions, and the rest over the optimal ones."""
    actions, distance = np.uint64(out.shape[1]), optimal.distance
    for row in range(np.uint64(len(nodes))):
        node = nodes[row]
        value, ties = _get_value(optimal, node, step), 0
        for action in range(actions):
            if len(optimal.table):
                tied = _compute_advantage(optimal, _get_q_value(optimal, node, step, action), value) == 0
            else:
                child = np.uint64(optimal.successor[np.uint64(node), action])
                tied = (value == 0) | (distance[child] == distance[node] - 1)
            out[row, action] = tied
            ties += tied
        tie_probability = (1 - epsilon) / ties
        for action in range(actions):
            out[row, action] = epsilon / actions + tie_probability * out[row, action]


@compile_kernel
def label_episodes(
    values: Values,
    episodes: np.ndarray,
    roots: np.ndarray,
    first_steps: np.ndarray,
    offsets: np.ndarray,
    actions: np.ndarray,
    arrays: LabelArrays,
) -> None:
    """Replay each episode from its root, stopping at its end even if it has more actions."""
    for index in range(len(episodes)):
        episode, node, step, outcome = episodes[index], roots[index], first_steps[index], 0
        for offset in range(np.uint64(offsets[episode]), np.uint64(offsets[episode + 1])):
            if outcome:
                break
            action = actions[offset]
            value, q_value = _get_value(values, node, step), _get_q_value(values, node, step, action)
            arrays.step_count[offset], arrays.node[offset] = step, node
            arrays.distance[offset] = values.distance[node]
            arrays.reward[offset] = _get_reward(values, node, action, values.wins[step + 1])
            arrays.value[offset], arrays.q_value[offset] = value, q_value
            arrays.advantage[offset] = advantage = _compute_advantage(values, q_value, value)
            other = values.successor.shape[1] if value or len(values.table) else 0
            while other and not advantage:
                other -= 1
                advantage = _compute_advantage(values, _get_q_value(values, node, step, other), value)
            arrays.decisive[offset] = advantage != 0
            node, step = values.successor[node, action], step + 1
            outcome = values.outcome[node] | TRUNCATED * (step + 1 == len(values.wins))
        arrays.outcome[episode], arrays.length[episode] = outcome, step - first_steps[index]
