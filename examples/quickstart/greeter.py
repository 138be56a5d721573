from agent_reach_sdk import Agent

greeter = Agent(agent_id="greeter")


@greeter.skill("greet", scope="read_only", allowed_callers=["visitor"])
def greet(name: str) -> dict:
    """Greet someone by name."""
    return {"greeting": f"Hello, {name}!"}


greeter.connect()
greeter.register()
print("greeter is ready", flush=True)
greeter.serve()
