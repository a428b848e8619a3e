"""From a request in OpenAI's form to a job for the engine, and back to an answer. The server and files share it."""
