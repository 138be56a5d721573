name: word_count
description: Counts the words of a text.
usage_hint: Use it when asked how long a text is.
scope: read_only
allowed_callers: ["*"]
inputs:
  text: {type: string, required: true}
examples:
  - {description: How many words is this?, input: {text: to be or not}, output: {words: 4}}
operations:
  commonest:
    description: Lists the commonest words of a text.
    scope: read_only
    inputs:
      text: {type: string, required: true}
      top: {type: integer, default: 3, minimum: 1}
policy: {timeout_ms: 10000}
