"""One SGLang rank without a model: its real controller, threads and host cache, on our back end.

It runs in SGLang's environment. Each line of input is a call as JSON, and is answered with one.
"""

import hashlib
import importlib.util
import json
import sys
import threading
from array import array
from types import SimpleNamespace
from unittest import mock

import torch
import transformers  # noqa: F401  It must not see the stand-in below.

if not importlib.util.find_spec("torchvision"):  # Only SGLang's image models use it.
    for name in ("", ".transforms", ".transforms.functional", ".io", ".transforms.v2"):
        sys.modules["torchvision" + name] = mock.MagicMock()

from prometheus_client import CollectorRegistry, generate_latest, multiprocess
from sglang.srt import runtime_context
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache import device_pool_info as info
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.pool_host import base as host_base
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup, PoolEntry
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.server_args import ServerArgs

PAGE, LAYERS, HEADS, WIDTH, TOKENS = 16, 2, 2, 64, 8192
host_base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0  # Else it wants 10 GiB free.


class Rank:
    controller = None

    def launch(self, model, extra, layout="page_first", tp_rank=0, tp_size=1, second_pool=False):
        if self.controller:
            self.controller.detach_storage_backend()
            self.controller = None
        arguments = ServerArgs(
            model_path=model,
            served_model_name="model",
            device="cpu",
            page_size=PAGE,
            tp_size=tp_size,
            enable_hierarchical_cache=True,
            hicache_storage_backend="dynamic",
            hicache_storage_backend_extra_config=json.dumps(extra),
        )
        runtime_context.reset_context()
        ranks = runtime_context.SpawnRanks(world_rank=tp_rank)
        runtime_context.publish(arguments, role="scheduler", ranks=ranks)
        self.host = _host_cache(layout)
        entries = [PoolEntry("kv", self.host, None, lambda layer: layer, True)]
        if second_pool:
            entries.append(PoolEntry("swa", _host_cache(layout), None, lambda layer: layer))
        device = mock.Mock(device="cpu", layer_num=LAYERS, dtype=torch.bfloat16)
        device.layer_router.wrapped_view.return_value = None
        device.layer_router.sub_pools.return_value = []
        settings, threshold, *_ = HybridCacheController.parse_storage_backend_extra_config(
            json.dumps(extra)
        )
        # One process has no peers to agree with.
        HybridCacheController._create_sync_groups = lambda self: []
        self.controller = HybridCacheController(
            *(mock.Mock(get_kvcache=lambda: device), HostPoolGroup(entries), PAGE),
            *(None, threading.Event()),
            write_policy="write_through",
            io_backend="direct",
            storage_backend="dynamic",
            prefetch_threshold=threshold,
            model_name="model",
            storage_backend_extra_config=settings,
        )

    def write(self, tokens, skip=0, salt=None):
        """Backs up the pages after `skip` tokens, filled at random. Returns each one's digest."""
        hashes, first = _hashes(tokens, salt), skip // PAGE
        slots = self.host.alloc(len(tokens) - skip)
        for start in slots[::PAGE].tolist():
            page = torch.randn_like(self.host.get_dummy_flat_data_page())
            self.host.set_from_flat_data_page(start, page)
        self.controller.write_storage(slots, tokens[skip:], hashes[first:], hashes[:first])
        done = self.controller.ack_backup_queue.get(timeout=60)
        return self._digests(slots, done.completed_tokens)

    def read(self, tokens, skip=0, salt=None):
        """Prefetches as the scheduler does for a request that has `skip` tokens here already."""
        controller, hashes, first = self.controller, _hashes(tokens, salt), skip // PAGE
        key = RadixKey(array("q", tokens[skip:]), cache_salt=salt)
        # The scheduler's prefix leaves out the pages of the last node that it matched.
        handle = SimpleNamespace(rid="request")
        controller.prefetch(handle, key, hashes[first - 1] if first else None, [])
        operation = controller.prefetch_hit_queue.get(timeout=60)
        if not operation.storage_hit_count:
            return []
        operation.host_indices = slots = self.host.alloc(operation.storage_hit_count)
        controller.prefetch_buffer.put(operation)
        arrived = 0
        while not (ack := controller.ack_prefetch_queue.get(timeout=60)).completed_req:
            arrived = max(arrived, ack.completed_tokens or 0)
        return self._digests(slots, arrived)

    def replace_weights(self):
        updater = SchedulerWeightUpdaterManager.__new__(SchedulerWeightUpdaterManager)
        updater.metrics_collector, updater.draft_worker = None, None
        updater.scheduler, updater.tp_worker = mock.Mock(), mock.Mock()
        updater.tp_worker.weight_update_runners.return_value = []
        assert updater.update_weights_from_disk(mock.Mock()).success

    def metrics(self):
        self.controller.storage_backend._metrics.publish()
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)
        return generate_latest(registry).decode()

    def dead_threads(self):
        return self.controller.dead_storage_workers()

    def _digests(self, slots, tokens):
        pages = [self.host.get_data_page(start) for start in slots[:tokens:PAGE].tolist()]
        digests = [hashlib.sha256(page.view(torch.uint8).numpy()).hexdigest() for page in pages]
        self.host.kv_buffer.zero_()
        self.host.free(slots)
        return digests


def _hashes(tokens, salt):
    return get_storage_hash_str(RadixKey(array("q", tokens), cache_salt=salt), None, PAGE)


def _host_cache(layout):
    def layers():
        shape = (PAGE, HEADS, WIDTH)
        return tuple(torch.zeros(shape, dtype=torch.bfloat16) for _ in range(LAYERS))

    pointers = torch.zeros(LAYERS, dtype=torch.uint64)
    buffers = info.KVBuffers(
        k=layers(),
        v=layers(),
        k_data_ptrs=pointers,
        v_data_ptrs=pointers,
        layout=info.KVBufferLayout.NHD,
    )
    device = info.MHABufferInfo(
        buffers=buffers,
        page_size=PAGE,
        head_num=HEADS,
        head_dim=WIDTH,
        v_head_dim=WIDTH,
        dtype=torch.bfloat16,
        device=torch.device("cpu"),
    )
    return MHATokenToKVPoolHost(
        *(device, TOKENS / PAGE, 0, PAGE, layout, False),
        device_capacity_tokens=PAGE,
        start_layer=0,
        end_layer=LAYERS,
    )


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    rank = Rank()
    for line in sys.stdin:
        call = json.loads(line)
        try:
            answer = {"result": getattr(rank, call.pop("do"))(**call)}
        except Exception as error:
            sys.excepthook(*sys.exc_info())
            answer = {"error": str(error)}
        print(json.dumps(answer), file=answers, flush=True)
