"""An experience replay buffer that stores each frame once, with n-step returns and priorities.

`layout` describes a buffer and `init` allocates it. `add`, `sample` and `set_priorities` are pure
functions of it. `make_updates` combines those three with your gradient step in one compiled loop,
and is what ``examples/dqn.py`` calls. `rlkit.replay.host` keeps the frames in host memory instead.

In shapes, T is the rollout length, B the number of environments, and N the batch size.
"""

from rlkit.replay import host
from rlkit.replay.device import add, init, sample, set_priorities
from rlkit.replay.layouts import layout
from rlkit.replay.state import Batch, Replay, size
from rlkit.replay.updates import count_updates, fold_in_step, make_updates

__all__ = [
    "Batch",
    "Replay",
    "add",
    "count_updates",
    "fold_in_step",
    "host",
    "init",
    "layout",
    "make_updates",
    "sample",
    "set_priorities",
    "size",
]
