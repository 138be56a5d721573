"""Says under which name others can verify a replica that they dial by IP address."""

from ipaddress import ip_address
from pathlib import Path

from cryptography import x509

from agentreach.wire.channels import read_secret
from agentreach.wire.errors import ReachError


def server_name(cert_file: Path | None, host: str) -> str:
    """The certificate's first name, if `host` is an IP address that it does not hold.

    A pod's address is unknown until it starts, so no certificate made beforehand can hold it.
    """
    if cert_file is None:
        return ""
    try:
        address = ip_address(host)
    except ValueError:
        return ""
    try:
        certificate = x509.load_pem_x509_certificate(read_secret(cert_file, "certificate file"))
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except ValueError, x509.ExtensionNotFound:
        message = f"{cert_file} is not a PEM certificate with a subject alternative name"
        raise ReachError("INVALID_ARGUMENT", message) from None
    addresses = names.get_values_for_type(x509.IPAddress)
    if address in addresses:
        return ""
    held = [*names.get_values_for_type(x509.DNSName), *map(str, addresses)]
    return held[0].replace("*", "replica") if held else ""
