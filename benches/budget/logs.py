"""Made-up request logs with every field of a real one, for the benchmark and the test of SQL."""

import json
import random
from collections.abc import Iterator
from datetime import datetime, timedelta

START = datetime(2026, 3, 1)
VERDICTS = ["good", "slow_start", "stalled", "slow_tokens", "slow_total", "failed", "excluded"]
OUTCOMES = {"failed": "upstream_error", "excluded": "cancelled"}


def lines(instance: int, count: int, days: float = 31) -> Iterator[str]:
    """One tap's log, with two classes and 50 tenants. The target of `batch` changes halfway."""
    rng = random.Random(instance)
    for number, verdict in enumerate(rng.choices(VERDICTS, [980, 3, 1, 2, 1, 2, 11], k=count)):
        arrival = START + timedelta(days=days * (number + 5 * rng.random()) / (count + 5))
        is_batch = rng.random() < 0.2
        prompt, answer = rng.randrange(20, 4000), rng.randrange(2, 600)
        ttft, tpot = round(rng.uniform(0.05, 1.5), 9), round(rng.uniform(0.01, 0.05), 9)
        duration, gap = round(ttft + tpot * (answer - 1), 9), round(3 * tpot, 9)
        tenant = rng.randrange(51)
        record = {
            "v": 1,
            "time": arrival.isoformat(timespec="microseconds") + "Z",
            "instance": f"tap-{instance}",
            "upstream": "large" if instance % 2 else "small",
            "model": "llama",
            "operation": "chat",
            "api": "openai_chat",
            "slo": "batch" if is_batch else "chat",
            "labels": {"tenant": f"tenant-{tenant}" if tenant else None},
            "streamed": True,
            "status": 200,
            "outcome": OUTCOMES.get(verdict, "completed"),
            "error": None,
            "verdict": verdict,
            "finish_reason": "stop",
            "in_flight_at_start": rng.randrange(100),
            "response_head_seconds": round(ttft / 20, 9),
            "ttft_seconds": ttft,
            "time_to_first_answer_seconds": ttft,
            "tpot_seconds": tpot,
            "max_gap_seconds": gap,
            "duration_seconds": duration,
            "elapsed_seconds": round(duration + 1e-4, 9),
            "client_wait_seconds": 0.0,
            "generation_tokens_per_second": round(1 / tpot, 3),
            "end_to_end_tokens_per_second": round(answer / duration, 3),
            "input_tokens": prompt,
            "cached_input_tokens": prompt // 3,
            "output_tokens": answer,
            "reasoning_tokens": None,
            "input_tokens_source": "usage",
            "output_tokens_source": "usage",
            "request_id": f"chatcmpl-{rng.getrandbits(128):032x}",
            "trace_id": None,
            "slo_target": (0.9 if 2 * number < count else 0.95) if is_batch else 0.99,
            "max_output_tokens": 1024,
            "upload_wait_seconds": 0.0,
            "stream_expected": True,
            "choices": 1,
            "answer_end_seconds": duration,
            "server_silence_seconds": gap,
            "unreadable_silence_seconds": None,
            "judged_tpot_seconds": tpot,
            "paused_seconds": 0.0,
            "paused_before_output_seconds": 0.0,
            "waiting_at_start": rng.randrange(3),
            "objectives_seconds": {"ttft": 30.0 if is_batch else 2.0, "tpot": 0.1, "max_gap": 10.0},
            "request_bytes": 4 * prompt + 90,
            "upstream_request_id": None,
            "queue_seconds": None,
            "prefill_seconds": None,
            "decode_seconds": None,
            "engine": "vllm",
            "engine_version": "0.11.0",
            "slots": 256,
            "kv_tokens": 420000,
            "purpose": None,
        }
        yield json.dumps(record, separators=(",", ":")) + "\n"
