from reach_executor.executor import Executor
from reach_executor.settings import ExecutorSettings
from reach_server.process import run_service


async def serve(settings: ExecutorSettings) -> None:
    await Executor(settings).run()


if __name__ == "__main__":
    run_service("executor", ExecutorSettings, serve)
