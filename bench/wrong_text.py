"""How far apart healthy and corrupted KV score on real SGLang in bfloat16."""

import asyncio
import statistics

import harness

from pdserve.engine.client import WorkerClient, rendezvous
from pdserve.host.http import local_session
from pdserve.supervisor.health.probes import TOKENS, make_prompt, text_error
from pdserve.topology.model import Health


async def _errors(workers, count, rng):
    errors = []
    async with local_session() as session:
        pair = [WorkerClient(session, worker["url"]) for worker in workers]
        for _ in range(count):
            prompt = make_prompt(rng, None)
            room = rendezvous("127.0.0.1", workers[0]["bootstrap_port"], rng.getrandbits(60))
            halves = (w.generate(prompt, TOKENS, int, scored=True, rendezvous=room) for w in pair)
            _, decoded = await asyncio.gather(*halves)
            reference = await pair[0].score(prompt + decoded.tokens)
            errors.append(text_error(decoded.logprobs, reference[-TOKENS:]))
    return errors


def wrong_text(folder, rng):
    flag = folder / "corrupt"
    env = {"PYTHONPATH": str(harness.ROOT / "tests/real/corrupter"), "CORRUPT_WHILE": str(flag)}
    with harness.supervised(harness.real(folder, env=env, health={"interval": "1h"})) as status:
        for name, count in (("healthy", 150), ("corrupted", 50)):
            errors = asyncio.run(_errors(status["workers"], count, rng))
            alarms = sum(error > Health.tolerance for error in errors)
            print(
                f"{name}: {alarms} alarms in {count} probes; error from {min(errors):.4f} "
                f"to {max(errors):.4f}, median {statistics.median(errors):.4f}"
            )
            flag.touch()
