"""The study's policy network and a linear critic, in NumPy."""

import numpy as np

from fairgrid.credit.one_hot import OneHotMatrix

HIDDEN_SIZE = 64
_CRITIC_DECAY = 0.5  # multiplies the statistics of earlier batches at each update
_RIDGE_PENALTY = 0.01

Inputs = np.ndarray | OneHotMatrix  # [states, features]


class PolicyNetwork:
    """An MLP with one hidden layer, trained by Adam, which makes the scale of the credit irrelevant."""

    def __init__(self, input_size: int, action_count: int, rng: np.random.Generator) -> None:
        shapes = (input_size, HIDDEN_SIZE), (HIDDEN_SIZE,), (HIDDEN_SIZE, action_count), (action_count,)
        self.parameters = [np.zeros(shape, np.float32) for shape in shapes]
        self.parameters[0] += rng.normal(size=shapes[0])
        self.reset_optimizer()

    def reset_optimizer(self) -> None:
        """Clear Adam's moments and step count."""
        self._moments = [np.zeros((2, *parameter.shape)) for parameter in self.parameters]
        self._step_count = 0

    def forward(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """Return the hidden activations and the action probabilities."""
        hidden_weight, hidden_bias, output_weight, output_bias = self.parameters
        hidden = inputs @ hidden_weight
        hidden += hidden_bias
        np.maximum(hidden, 0, out=hidden)
        # The logits are transposed, because NumPy reduces a short last axis slowly.
        logits = (hidden @ output_weight).T.astype(np.float64, order="C") + output_bias[:, None]
        exponentials = np.exp(logits - logits.max(axis=0))
        return hidden, np.ascontiguousarray((exponentials / exponentials.sum(axis=0)).T)

    def backward(self, inputs: Inputs, hidden: np.ndarray, logit_grad: np.ndarray) -> list[np.ndarray]:
        """Return the gradient of each parameter, given the gradient of the logits."""
        scale = abs(logit_grad).max() or 1  # keeps any credit within the range of float32
        logit_grad = (logit_grad / scale).astype(np.float32)
        hidden_grad, ones = logit_grad @ self.parameters[2].T, np.ones(len(hidden), np.float32)
        hidden_grad *= hidden > 0
        grads = (hidden_grad.T @ inputs).T, ones @ hidden_grad, hidden.T @ logit_grad, ones @ logit_grad
        return [grad.astype(np.float64) * scale for grad in grads]

    def apply_gradients(self, gradients: list[np.ndarray], learning_rate: float) -> None:
        """Take one Adam step of gradient ascent."""
        self._step_count += 1
        for parameter, (mean, square), gradient in zip(
            self.parameters, self._moments, gradients, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            rms = np.sqrt(square / (1 - 0.999**self._step_count))
            if max_rms := rms.max():
                parameter += learning_rate * mean / (1 - 0.9**self._step_count) / (rms + 1e-6 * max_rms)


class Critic:
    """Ridge regression of earlier batches' returns on a policy's hidden activations and the time left.

    Every attribute is a NumPy array, so `vars(critic)` is a complete checkpoint.
    """

    def __init__(self, hidden_size: int = HIDDEN_SIZE) -> None:
        feature_count = 2 * (hidden_size + 1)
        self.gram_matrix = np.zeros((feature_count, feature_count))
        self.target_moments = np.zeros(feature_count)
        self.weights = np.zeros(feature_count)

    @staticmethod
    def features(hidden: np.ndarray, time_left: np.ndarray) -> np.ndarray:
        """Return `hidden` with a bias column, then the same multiplied by the fraction `time_left`."""
        features = np.empty((len(hidden), 2, hidden.shape[1] + 1), np.result_type(hidden, np.float32))
        features[:, 0, :-1], features[:, 0, -1] = hidden, 1
        np.multiply(features[:, 0], time_left[:, None].astype(np.float32), out=features[:, 1])
        return features.reshape(len(hidden), 2 * features.shape[2])

    def values(self, features: np.ndarray) -> np.ndarray:
        """Predict the value of each row of `features`."""
        return (features @ self.weights.astype(np.float32)).astype(np.float64)

    def learn(self, features: np.ndarray, returns: np.ndarray) -> None:
        """Add a batch to the decayed statistics, and refit the weights."""
        count = len(returns)
        self.gram_matrix = _CRITIC_DECAY * self.gram_matrix + features.T @ features / count
        self.target_moments = (
            _CRITIC_DECAY * self.target_moments + returns.astype(np.float32) @ features / count
        )
        regularizer = _RIDGE_PENALTY * np.eye(len(self.weights))
        self.weights = np.linalg.solve(self.gram_matrix + regularizer, self.target_moments)
