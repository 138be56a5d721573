"""Offers the tools of an MCP server as skills: `reach attach mcp`."""
