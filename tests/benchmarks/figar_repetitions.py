"""How much the repeat counts of a FiGAR run's policy depend on the state."""

import argparse
from pathlib import Path

import jax
import numpy as np
from scipy.special import softmax
from scipy.stats import entropy

import rlkit

NUM_ENVS = 4


def collect_repetition_logits(policy, length):
    """Return the repetition head's logits in the states that the policy visits, as `[N, K]`."""

    def act(policy, key, obs):
        (_, repetition_logits), _ = policy.apply(policy.params, obs)
        return policy(key, obs), repetition_logits

    envs = rlkit.envs.make(policy.protocol, NUM_ENVS)
    with rlkit.Collector(envs, act, length=length) as collect:
        rollout, _ = collect(policy, jax.random.key(0))
    return np.asarray(rollout.extras)[np.asarray(rollout.valid)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_directory", type=Path)
    parser.add_argument("--length", type=int, default=600, help="agent steps in each environment")
    args = parser.parse_args()

    policy = rlkit.load_policy(args.run_directory)
    probabilities = softmax(collect_repetition_logits(policy, args.length), axis=-1)
    mean_repeats = probabilities @ np.array(policy.protocol.repetitions)
    marginal_bits = entropy(probabilities.mean(0), base=2)
    conditional_bits = entropy(probabilities, base=2, axis=-1).mean()
    print(f"Mutual information with the state: {marginal_bits - conditional_bits:.2f} bits")
    print(f"Entropy over all states: {marginal_bits:.2f} bits")
    print(f"Mean repeats, 5th and 95th percentile: {np.percentile(mean_repeats, [5, 95]).round(1)}")


if __name__ == "__main__":
    main()
