"""The bundled cases, one TOML file per operator."""
