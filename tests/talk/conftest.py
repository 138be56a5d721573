from tests.cli.conftest import as_admin, reach  # noqa: F401
from tests.sdk.conftest import caller, new_agent, new_async_agent, offer  # noqa: F401
