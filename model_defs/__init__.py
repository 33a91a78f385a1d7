"""The bundled models. Each uses the public interface alone."""
