"""Losses with one value per sample, and the masked mean that reduces them.

In shapes, ``*B`` stands for any batch axes and ``A`` for the number of actions. Arguments never
broadcast: a shape mismatch raises `AssertionError` while tracing. Only the first argument of a
loss receives gradients, and the result is float32 or wider.

Where a loss takes `valid`, invalid samples have zero loss and zero gradient, even if their inputs
are NaN. `masked_mean` still requires the mask, to count the valid samples.
"""

from rlkit._atoms import compute_categorical_mean
from rlkit.losses.distributional import (
    categorical_q_loss,
    compute_hl_gauss_loss,
    compute_implicit_quantile_loss,
    compute_quantile_target,
    quantile_q_loss,
    select_action_distribution,
)
from rlkit.losses.munchausen import compute_munchausen_target
from rlkit.losses.policy import (
    compute_surrogate_loss,
    entropy,
    entropy_loss,
    log_prob,
    policy_gradient_loss,
)
from rlkit.losses.ppo import (
    clipped_policy_loss,
    clipped_value_loss,
    compute_clipped_surrogate_loss,
    normalise_advantages,
)
from rlkit.losses.q_learning import (
    action_value,
    double_q_loss,
    expected_sarsa_loss,
    n_step_q_loss,
    q_learning_loss,
    sarsa_loss,
)
from rlkit.losses.reduce import masked_mean, masked_mean_grad
from rlkit.losses.soft import (
    soft_actor_loss,
    soft_critic_loss,
    soft_forward_kl_loss,
    soft_value,
    target_entropy,
    temperature_loss,
)
from rlkit.losses.value import huber_loss, value_loss

__all__ = [
    "action_value",
    "categorical_q_loss",
    "clipped_policy_loss",
    "clipped_value_loss",
    "compute_categorical_mean",
    "compute_clipped_surrogate_loss",
    "compute_hl_gauss_loss",
    "compute_implicit_quantile_loss",
    "compute_munchausen_target",
    "compute_quantile_target",
    "compute_surrogate_loss",
    "double_q_loss",
    "entropy",
    "entropy_loss",
    "expected_sarsa_loss",
    "huber_loss",
    "log_prob",
    "masked_mean",
    "masked_mean_grad",
    "n_step_q_loss",
    "normalise_advantages",
    "policy_gradient_loss",
    "q_learning_loss",
    "quantile_q_loss",
    "sarsa_loss",
    "select_action_distribution",
    "soft_actor_loss",
    "soft_critic_loss",
    "soft_forward_kl_loss",
    "soft_value",
    "target_entropy",
    "temperature_loss",
    "value_loss",
]
