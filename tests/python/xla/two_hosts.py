"""Makes a process one of two hosts with four XLA devices each.

XLA's CPU runtime cannot span processes. So each process has all eight devices, and the calls that
tell which are local are narrowed to its half. The other half's shards keep their old values.
"""

import os

HOSTS = 2
DEVICES_PER_HOST = 4


def become_host(host):
    os.environ["PJRT_DEVICE"] = "CPU"
    os.environ["CPU_NUM_DEVICES"] = str(HOSTS * DEVICES_PER_HOST)
    from torch_xla import _XLAC

    def local(per_device):
        return [item for n, item in enumerate(per_device) if n // DEVICES_PER_HOST == host]

    def narrowed(function):
        return lambda tensors: [local(per_device) for per_device in function(tensors)]

    all_devices = _XLAC._xla_get_runtime_devices
    all_shards = _XLAC._get_local_shards
    set_all_shards = _XLAC._load_local_shards
    from_all_shards = _XLAC._global_tensor_from_cpu_shards

    def set_local_shards(tensor, shards, devices):
        assert list(devices) == local(all_devices())
        by_device = {device: shard for shard, device in all_shards([tensor])[0]}
        by_device.update(zip(devices, shards, strict=True))
        set_all_shards(tensor, list(by_device.values()), list(by_device))

    for name in ("_get_local_shards", "_get_local_shard_replica_and_indices"):
        setattr(_XLAC, name, narrowed(getattr(_XLAC, name)))
    _XLAC._load_local_shards = set_local_shards
    _XLAC._global_tensor_from_cpu_shards = lambda own, *rest: from_all_shards(own * HOSTS, *rest)
    _XLAC._xla_get_runtime_devices = lambda: local(all_devices())
    _XLAC._xla_get_num_processes = lambda: HOSTS
    _XLAC._xla_get_process_index = lambda: host
