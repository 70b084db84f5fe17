"""JAX's threads do not survive a fork, so a child that used a policy would wait for them for ever."""

import os

_first_user: dict[str, int] = {}


def refuse_forked() -> None:
    """Notes the process that first uses a policy, and raises in any that has been forked from it."""
    if _first_user.setdefault("pid", os.getpid()) != os.getpid():
        raise RuntimeError(
            "This process was forked after a policy had been loaded, and JAX cannot run in it. Load the policy in "
            'each worker after the fork, or start the workers with the method "spawn".'
        )
