"""How models write reasoning and tool calls. One description gives a format's parser, grammar and fixed text."""
