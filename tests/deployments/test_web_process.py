"""The web server as a real process, over TLS, and its systemd unit."""

import errno
import ipaddress
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import httpx2
import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from caselock.deployments import web_process
from caselock.errors import CaselockError
from caselock.runtime.log_handlers import log_to_workspace
from caselock.schemas.accounts import Role
from caselock.schemas.web import WebSettings
from caselock.storage.service_states import read_service_alarms, read_service_states
from caselock.tasks.accounts import access, users
from tests.deployments.service import list_child_ids, wait_until
from tests.web.harness import PASSWORD, append_settings, post_sign_in

TLS_SETTINGS = '[web]\ntls_certificate = "certificate.pem"\ntls_key = { secret_file = "key.pem" }'


def write_certificate(directory):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=caselock test")
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    encoding = serialization.Encoding.PEM
    (directory / "certificate.pem").write_bytes(certificate.public_bytes(encoding))
    key_bytes = key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (directory / "key.pem").write_bytes(key_bytes)


def test_the_web_command_serves_over_tls_and_seals_the_access_log_when_it_stops(lab):
    write_certificate(lab.root)
    append_settings(lab, TLS_SETTINGS)
    workspace = lab.study.workspace
    users.add_user(workspace, "auditor", Role.AUDITOR, PASSWORD, access.get_system_actor())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(lab.root / "certificate.pem")
    command = [sys.executable, "-m", "caselock", "-w", lab.root, "web", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[0] for line in process.stdout if (match := re.search(r"http\S+", line)))
            assert url.startswith("https://127.0.0.1:")
            with httpx2.Client(base_url=url, verify=context, trust_env=False, timeout=120) as client:
                assert "Secure" in post_sign_in(client, "auditor").headers["set-cookie"]
                assert client.get("/access-log").status_code == 200
        finally:
            process.terminate()
    assert process.returncode == 0
    assert access.verify_access_log(workspace) == access.AccessVerification(3, 0, [])


def test_a_killed_server_is_restarted_on_the_same_socket_and_ends_with_its_supervisor(lab):
    study = lab.study
    with log_to_workspace(lab.root), web_process.supervise_web_server(study, 0) as url:
        assert url in read_service_states(study.workspace)[0].summary
        os.kill(wait_until(lambda: list_child_ids(lab, "web server"))[0], signal.SIGKILL)
        assert httpx2.get(f"{url}/health", trust_env=False, timeout=180).json() == {"status": "degraded"}
        assert "stopped unexpectedly" in read_service_alarms(study.workspace)[0].message
    assert len(list_child_ids(lab, "web server")) == 2
    assert not psutil.pid_exists(list_child_ids(lab, "web server")[1])
    assert read_service_alarms(study.workspace) == []


def test_only_the_default_port_falls_back_to_a_free_one(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        port = occupant.getsockname()[1]
        monkeypatch.setattr(web_process, "DEFAULT_PORT", port)
        with web_process.open_listener(WebSettings(), None) as listener:
            assert listener.getsockname()[0] == "127.0.0.1"
            assert listener.getsockname()[1] != port
        for settings in (WebSettings(port=port), WebSettings(public_url="https://caselock.invalid")):
            with pytest.raises(CaselockError, match=f"port {port}: {os.strerror(errno.EADDRINUSE)}"):
                web_process.open_listener(settings, None)


def test_unusable_tls_files_are_reported_before_the_start(lab, cli):
    append_settings(lab, TLS_SETTINGS)
    assert "No such file" in cli("-w", lab.root, "web", "--port", 0, exit_code=1)
    write_certificate(lab.root)
    (lab.root / "key.pem").write_text("invalid")
    assert "not a matching pair" in cli("-w", lab.root, "web", "--port", 0, exit_code=1)


def test_the_unit_grants_the_capability_only_for_a_privileged_port(lab, cli):
    assert "Capabilities" not in cli("-w", lab.root, "systemd", "--web-port", 8443)
    unit = cli("-w", lab.root, "systemd", "--web-port", 443)
    assert '"serve" "--web-port" "443"\n' in unit
    assert "AmbientCapabilities=CAP_NET_BIND_SERVICE\n" in unit
