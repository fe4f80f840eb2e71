"""Engines' metrics, under the names and labels that their sources give them."""

from kvpool.adapter import names


def adapter(namespace="space", up=1, pending=0, loaded=0, seconds=0):
    return (
        f'{names.INFO}{{namespace="{namespace}"}} 1.0\n{names.POOL_UP} {up}\n'
        f"{names.PENDING_SAVES} {pending}\n"
        f"{names.LOADED_TOKENS} {loaded}\n{names.LOAD_SECONDS} {seconds}\n"
    )


def vllm(caching=True, block=16, local=0, pool=0):
    return f"""\
process_start_time_seconds 1.7e+09
vllm:num_requests_running{{engine="0",model_name="m"}} 2.0
vllm:num_requests_running{{engine="1",model_name="m"}} 3.0
vllm:num_requests_waiting{{engine="0",model_name="m"}} 1.0
vllm:num_requests_waiting_by_reason{{engine="0",model_name="m",reason="capacity"}} 1.0
vllm:kv_cache_usage_perc{{engine="0",model_name="m"}} 0.5
vllm:kv_cache_usage_perc{{engine="1",model_name="m"}} 0.25
vllm:prompt_tokens_total{{engine="0",model_name="m"}} 900.0
vllm:cache_config_info{{engine="0",enable_prefix_caching="{caching}",block_size="{block}",\
kv_cache_size_tokens="4000"}} 1.0
vllm:cache_config_info{{engine="1",block_size="16",num_gpu_blocks="100"}} 1.0
{names.REUSED_TOKENS}{{engine="0",source="local"}} {local}
{names.REUSED_TOKENS}{{engine="0",source="pool"}} {pool}
"""


def sglang(local=0, pool=0):
    return f"""\
# HELP sglang:num_running_reqs The number of running requests.
sglang:num_running_reqs{{dp_rank="0",tp_rank="0",priority=""}} 4.0
sglang:num_running_reqs{{dp_rank="0",tp_rank="0",priority="1"}} 3.0
sglang:num_running_reqs{{dp_rank="0",tp_rank="1",priority=""}} 4.0
sglang:num_running_reqs{{dp_rank="1",tp_rank="0",priority=""}} 1.0
sglang:num_queue_reqs{{dp_rank="0",tp_rank="0"}} 7.0
sglang:token_usage{{dp_rank="0",tp_rank="0"}} 0.75
sglang:max_total_num_tokens{{dp_rank="0",tp_rank="0"}} 5000.0
sglang:max_total_num_tokens{{dp_rank="0",tp_rank="1"}} 5000.0
sglang:prompt_tokens_total{{is_streaming="true"}} 10.0
sglang:prompt_tokens_total{{is_streaming="false"}} 20.0
sglang:cached_tokens_total{{cache_source="device"}} {local}
sglang:cached_tokens_total{{cache_source="storage"}} {pool}
"""
