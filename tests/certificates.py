"""Certificate files for tests."""

import datetime
from dataclasses import dataclass

import trustme

LAST_YEAR = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=365)


@dataclass(frozen=True)
class Files:
    ca: str
    cert: str
    key: str

    @property
    def options(self):
        return ["--tls-ca", self.ca, "--tls-cert", self.cert, "--tls-key", self.key]


def issue(folder, name="node", *, ca=None, host="127.0.0.1", **options):
    """Write NAME.pem, NAME.key and NAME-ca.pem. `options` are trustme's."""
    ca = ca or trustme.CA()
    files = Files(*(str(folder / f"{name}{end}") for end in ("-ca.pem", ".pem", ".key")))
    issued = ca.issue_cert(host, **options)
    ca.cert_pem.write_to_path(files.ca)
    for position, link in enumerate(issued.cert_chain_pems):
        link.write_to_path(files.cert, append=position > 0)
    issued.private_key_pem.write_to_path(files.key)
    return files
