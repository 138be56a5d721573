from datetime import date


def execute(args, context):
    return date.today().isoformat()
