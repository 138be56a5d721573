async def execute(args, context):
    text = await context.call("tidy", {"text": args["draft"]})
    context.progress(0.5, "tidied")
    counted = await context.call("word_count", {"text": text})
    return {
        "text": text,
        "for": context["agent_name"],
        "on": await context.call("today"),
        **counted,
    }
