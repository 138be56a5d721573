def execute(args, context):
    return " ".join(args["text"].split())
