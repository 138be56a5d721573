from collections import Counter


def run(text: str) -> dict:
    return {"words": len(text.split())}


def commonest(text: str, top: int) -> list[str]:
    return [word for word, _ in Counter(text.lower().split()).most_common(top)]
