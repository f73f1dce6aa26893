# A model on an OpenAI-style server. Give model.url and model.name, and model.server if it is not OpenAI's own API.
server: openai
name: null
