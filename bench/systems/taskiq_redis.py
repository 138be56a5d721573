"""taskiq on a Redis stream with acknowledgements and stored results, all fsynced."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from redis.asyncio import Redis
from taskiq import AsyncTaskiqDecoratedTask, TaskiqResult
from taskiq.receiver import Receiver
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from agentreach.wire.ids import new_id
from bench.systems import Client, Config, Payload, Site
from reach_cli.local.ports import free_block
from tools.daemons import accepts
from tools.programs import find

RESULTS = "results"


class PushedResults(RedisAsyncResultBackend[Any]):
    """Also publishes each result. taskiq's own caller polls, which would cost it latency or CPU."""

    async def set_result(self, task_id: str, result: TaskiqResult[Any]) -> None:
        value = self.serializer.dumpb(result.model_dump(mode="json"))
        pipeline = Redis(connection_pool=self.redis_pool).pipeline(transaction=False)
        pipeline.set(task_id, value)
        pipeline.publish(RESULTS, task_id.encode() + b" " + value)
        await pipeline.execute()


async def _echo(payload: Payload) -> Payload:
    return payload


def _task(config: Config) -> tuple[AsyncTaskiqDecoratedTask[..., Any], PushedResults]:
    connections = 2 * max(config["in_flight"]) + 2
    results = PushedResults(config["url"], max_connection_pool_size=connections)
    broker = RedisStreamBroker(config["url"], max_connection_pool_size=connections, consumer_id="0")
    return broker.with_result_backend(results).register_task(_echo, "echo"), results


def deploy(site: Site) -> None:
    port = free_block(1)
    site.config["url"] = f"redis://127.0.0.1:{port}"
    options = ["--bind", "127.0.0.1", "--port", str(port), "--dir", str(site.directory)]
    options += ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
    site.run("redis", find("redis-server"), *options).wait_until(lambda: accepts(port))
    site.start_worker()


async def serve(config: Config) -> None:
    task, _ = _task(config)
    task.broker.is_worker_process = True
    await Receiver(task.broker, max_async_tasks=2 * max(config["in_flight"])).listen(
        asyncio.Event()
    )


@asynccontextmanager
async def connect(config: Config) -> AsyncIterator[Client]:
    task, results = _task(config)
    waiting: dict[str, asyncio.Future[Any]] = {}

    async def echo(payload: Payload) -> Any:
        task_id = new_id()
        answer = waiting[task_id] = asyncio.get_running_loop().create_future()
        await task.kicker().with_task_id(task_id).kiq(payload)
        return await answer

    async def deliver() -> None:
        async for message in subscription.listen():
            task_id, _, value = message["data"].partition(b" ")
            result = results.serializer.loadb(value)
            waiting.pop(task_id.decode()).set_result(result["return_value"])

    await task.broker.startup()
    async with Redis.from_url(config["url"]) as redis, asyncio.TaskGroup() as group:
        subscription = redis.pubsub(ignore_subscribe_messages=True)
        await subscription.subscribe(RESULTS)
        delivering = group.create_task(deliver())
        yield Client(echo)
        delivering.cancel()
    await task.broker.shutdown()
