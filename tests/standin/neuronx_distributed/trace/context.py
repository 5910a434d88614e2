import os

current = None


def platform_target():
    target = os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE") or os.environ.get("STANDIN_DEVICE")
    if target not in ("trn1", "trn1n", "trn2"):
        raise RuntimeError(f"no usable platform target: {target}")
    return target


class NxDParallelState:
    def __init__(
        self,
        world_size=1,
        rank=0,
        tensor_model_parallel_size=1,
        pipeline_model_parallel_size=1,
        context_parallel_size=1,
        expert_model_parallel_size=1,
        lnc_size=None,
    ):
        assert rank == 0
        assert world_size == tensor_model_parallel_size * pipeline_model_parallel_size * context_parallel_size
        assert lnc_size in (None, 2 if platform_target() == "trn2" else 1)
        self.world_size = world_size

    def __enter__(self):
        global current
        assert current is None
        current = self
        return self

    def __exit__(self, *_):
        global current
        current = None
