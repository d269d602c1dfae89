"""The learning rate over a run."""

from mechicl.config import Config


def learning_rate(config: Config, step: int) -> float:
    """The rate of the ``step``-th update, counting from 1."""
    warm_up = step / config.warmup_steps
    if config.schedule == "inverse-sqrt":
        return config.learning_rate * min(warm_up, warm_up**-0.5)
    return config.learning_rate * min(warm_up, 1.0, 4 * (config.steps + 1 - step) / config.steps)
