"""A private certificate authority, and the servers' certificate signed by it."""

from collections.abc import Sequence
from datetime import datetime, timedelta, timezone
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from shardfleet.host.files import write_private
from shardfleet.servers.addresses import as_ip
from shardfleet.servers.config import CA_FILE, CERTIFICATE_FILE, KEY_FILE

CA_KEY_FILE = "ca.key"
_CA_LIFE = timedelta(days=3650)
_SERVER_LIFE = timedelta(days=825)
_CLOCK_SKEW = timedelta(days=1)

_ALWAYS = (datetime(1970, 1, 1, tzinfo=timezone.utc), datetime(2200, 1, 1, tzinfo=timezone.utc))

Key = ec.EllipticCurvePrivateKey
Validity = tuple[datetime, datetime]


def issue_certificates(folder: Path, hosts: Sequence[str]) -> str:
    """Write a new server certificate for `hosts` into `folder`, and return the CA's as PEM text.

    A CA that is already there is kept, so that consumers which trust it go on working.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    ca_key, ca = _load_authority(folder) or _create_authority(folder)
    _write_server_files(folder, hosts, ca_key, ca, _from_now(_SERVER_LIFE))
    return _certificate_pem(ca)


class SharedAuthority:
    """A CA that each host derives from the shared secret. Nothing expires, since hosts' clocks may differ."""

    def __init__(self, seed: bytes) -> None:
        self._key = ec.derive_private_key(int.from_bytes(seed[:31], "big") + 1, ec.SECP256R1())
        name = _name("shardfleet shared CA")
        self._ca = _draft(name, name, self._key, _ALWAYS, is_ca=True).sign(self._key, hashes.SHA256())
        self.pem = _certificate_pem(self._ca)

    def issue_to_servers(self, folder: Path, hosts: Sequence[str]) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(folder / CA_FILE, self.pem)
        _write_server_files(folder, hosts, self._key, self._ca, _ALWAYS)

    def issue_to_client(self) -> str:
        """Return a client's key and its certificate, as PEM text."""
        usage = ExtendedKeyUsageOID.CLIENT_AUTH
        return "".join(_issue("client", ["client.invalid"], usage, self._key, self._ca, _ALWAYS))


def _from_now(life: timedelta) -> Validity:
    start = datetime.now(timezone.utc) - _CLOCK_SKEW
    return start, start + life


def _write_server_files(
    folder: Path, hosts: Sequence[str], ca_key: Key, ca: x509.Certificate, valid: Validity
) -> None:
    key, certificate = _issue("servers", hosts, ExtendedKeyUsageOID.SERVER_AUTH, ca_key, ca, valid)
    write_private(folder / KEY_FILE, key)
    write_private(folder / CERTIFICATE_FILE, certificate)


def _issue(
    role: str,
    hosts: Sequence[str],
    usage: x509.ObjectIdentifier,
    ca_key: Key,
    ca: x509.Certificate,
    valid: Validity,
) -> tuple[str, str]:
    key = ec.generate_private_key(ec.SECP256R1())
    names = []
    for host in dict.fromkeys(hosts):
        ip = as_ip(host)
        names.append(x509.IPAddress(ip) if ip else x509.DNSName(host))
    certificate = (
        _draft(_name(f"shardfleet {role}"), ca.subject, key, valid, is_ca=False)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), critical=False
        )
        .sign(ca_key, hashes.SHA256())
    )
    return _key_pem(key), _certificate_pem(certificate)


def _load_authority(folder: Path) -> tuple[Key, x509.Certificate] | None:
    try:
        key = serialization.load_pem_private_key((folder / CA_KEY_FILE).read_bytes(), password=None)
        ca = x509.load_pem_x509_certificate((folder / CA_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    outlives_server = ca.not_valid_after_utc > datetime.now(timezone.utc) + _SERVER_LIFE
    if isinstance(key, Key) and key.public_key() == ca.public_key() and outlives_server:
        return key, ca
    return None


def _create_authority(folder: Path) -> tuple[Key, x509.Certificate]:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name("shardfleet CA")
    ca = _draft(name, name, key, _from_now(_CA_LIFE), is_ca=True).sign(key, hashes.SHA256())
    write_private(folder / CA_KEY_FILE, _key_pem(key))
    write_private(folder / CA_FILE, _certificate_pem(ca))
    return key, ca


def _draft(
    subject: x509.Name, issuer: x509.Name, key: Key, valid: Validity, *, is_ca: bool
) -> x509.CertificateBuilder:
    """Start a certificate with the extensions that strict verification, Python's default from 3.13, needs."""
    start, end = valid
    usage = x509.KeyUsage(
        digital_signature=not is_ca,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _key_pem(key: Key) -> str:
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return pem.decode()


def _certificate_pem(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(serialization.Encoding.PEM).decode()
