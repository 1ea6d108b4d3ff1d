"""The bundled configs."""
