"""An engine's figures under vLLM's names."""

import json

from loadtest.simulated.engine import Engine


def exposition(engine: Engine) -> str:
    profile, counted = engine.profile, engine.counters
    gauges = {
        "num_requests_running": engine.active - engine.waiting,
        "num_requests_waiting": engine.waiting,
        "kv_cache_usage_perc": min(1.0, engine.active_tokens / profile.capacity_tokens),
    }
    counters = {
        "prefix_cache_queries_total": counted.prompt_tokens,
        "prefix_cache_hits_total": counted.cached_tokens,
        "external_prefix_cache_hits_total": counted.pool_tokens,
        "prompt_tokens_total": counted.prompt_tokens,
        "generation_tokens_total": counted.output_tokens,
    }
    labels = f'engine="0",model_name={json.dumps(profile.model, ensure_ascii=False)}'
    cache = (
        f'block_size="{profile.block_tokens}",enable_prefix_caching="True",engine="0",'
        f'kv_cache_size_tokens="{profile.capacity_tokens}",num_gpu_blocks="{engine.cache.capacity}"'
    )
    lines = [
        "# TYPE process_start_time_seconds gauge",
        f"process_start_time_seconds {engine.started_at}",
        "# TYPE vllm:cache_config_info gauge",
        f"vllm:cache_config_info{{{cache}}} 1.0",
    ]
    for kind, values in (("gauge", gauges), ("counter", counters)):
        for name, value in values.items():
            lines += [f"# TYPE vllm:{name} {kind}", f"vllm:{name}{{{labels}}} {float(value)}"]
    return "\n".join(lines) + "\n"
