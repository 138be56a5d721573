"""A private certificate authority whose key stays in a folder."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from agentreach.wire.channels import Tls
from agentreach.wire.errors import ReachError
from reach_cli.local.keys import TOKEN_LIFETIME_S, write_private

CA_LIFETIME = timedelta(days=3650)
CLOCK_SKEW = timedelta(hours=1)
_PEM = serialization.Encoding.PEM


class Authority:
    """Kept in NAME.key and NAME.crt. It is never replaced, as that would cut off every holder."""

    def __init__(self, directory: Path, name: str = "ca") -> None:
        self._directory = directory
        self.file = directory / f"{name}.crt"
        key_file = directory / f"{name}.key"
        if not self.file.exists():
            key = _new_key(key_file)
            write_private(self.file, _self_signed(key, f"Agent-Reach {name}").public_bytes(_PEM))
        try:
            # Any further certificates in the file are trusted too, as during a rotation.
            self._certificate = x509.load_pem_x509_certificate(self.file.read_bytes())
            loaded = serialization.load_pem_private_key(key_file.read_bytes(), None)
        except ValueError, TypeError:
            loaded = None
        if not (
            isinstance(loaded, ec.EllipticCurvePrivateKey)
            and loaded.public_key() == self._certificate.public_key()
        ):
            message = f"{key_file} is not the EC key of the first certificate in {self.file}"
            raise ReachError("INVALID_ARGUMENT", message)
        self._key = loaded

    def issue(
        self, name: str, hosts: Sequence[str] = (), lifetime_s: float = TOKEN_LIFETIME_S
    ) -> Tls:
        """Writes NAME.tls.crt and NAME.tls.key. Without `hosts` it cannot pose as a server."""
        files = Tls(self.file, *(self._directory / f"{name}.tls.{end}" for end in ("crt", "key")))
        assert files.cert_file
        assert files.key_file
        usages = [ExtendedKeyUsageOID.CLIENT_AUTH]
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        draft = (
            _draft(_new_key(files.key_file), name, timedelta(seconds=lifetime_s))
            .issuer_name(self._certificate.subject)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(issuer, critical=False)
        )
        if hosts:
            usages.append(ExtendedKeyUsageOID.SERVER_AUTH)
            names = x509.SubjectAlternativeName(map(_general_name, hosts))
            draft = draft.add_extension(names, critical=False)
        draft = draft.add_extension(x509.ExtendedKeyUsage(usages), critical=False)
        write_private(files.cert_file, draft.sign(self._key, hashes.SHA256()).public_bytes(_PEM))
        return files


def _new_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    pkcs8 = serialization.PrivateFormat.PKCS8
    write_private(path, key.private_bytes(_PEM, pkcs8, serialization.NoEncryption()))
    return key


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _draft(key: ec.EllipticCurvePrivateKey, name: str, life: timedelta) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(_name(name))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - CLOCK_SKEW)
        .not_valid_after(now + life)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _self_signed(key: ec.EllipticCurvePrivateKey, name: str) -> x509.Certificate:
    # OpenSSL finds a CA by its name, so two that are trusted together need different ones.
    name += f" {x509.SubjectKeyIdentifier.from_public_key(key.public_key()).digest[:4].hex()}"
    signs_certificates = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=True,
        crl_sign=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        _draft(key, name, CA_LIFETIME)
        .issuer_name(_name(name))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
        .sign(key, hashes.SHA256())
    )


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)
