from tests.node.sampling.rig import sampling  # noqa: F401
