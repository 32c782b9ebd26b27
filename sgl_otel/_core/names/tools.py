"""Names on the span of a tool or retrieval step, from the GenAI conventions."""

KIND_TOOL = "tool"
EXECUTE_TOOL = "execute_tool"

NAME = "gen_ai.tool.name"
TYPE = "gen_ai.tool.type"
DESCRIPTION = "gen_ai.tool.description"
ARGUMENTS = "gen_ai.tool.call.arguments"
RESULT = "gen_ai.tool.call.result"
