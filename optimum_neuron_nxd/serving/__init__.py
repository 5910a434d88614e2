"""The HTTP server: the OpenAI, TGI and SageMaker protocols over one engine."""
