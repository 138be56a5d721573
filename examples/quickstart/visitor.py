from agent_reach_sdk import Agent

visitor = Agent(agent_id="visitor")
visitor.connect()
print(visitor.invoke_skill("greet", {"name": "Ada"}).wait_result())
