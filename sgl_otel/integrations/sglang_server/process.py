from sgl_otel.integrations.serving import process

__getattr__ = process.__getattribute__
