"""How a skill says that it speaks in MCP's results, which the gateway then passes on unchanged."""

# In the output schema: the output is a CallToolResult. The value has the tool's `title`,
# `annotations` and `outputSchema`.
TOOL_KEYWORD = "x-mcp-tool"
# In an error's details, with the task's id: the attempt's chunks are the result that says so.
# An error is too small to hold one.
RESULT_IN_CHUNKS = "mcp_result_in_chunks_of"
