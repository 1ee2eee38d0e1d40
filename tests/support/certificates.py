"""A certificate for a TLS server on loopback."""

import subprocess


def self_signed(folder):
    """Return the path of a file that holds both the key and the certificate."""
    path = f"{folder}/loopback.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-nodes", "-subj", "/CN=loopback"]
    command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", path, "-out", path]
    command += ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, check=True, capture_output=True)
    return path
