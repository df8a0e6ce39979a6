"""Signing a ticket and checking one, and changing the ticket that a run has."""

import hmac

from shardfleet.planning.stores import RunStores
from shardfleet.servers.shared.secret import Secret, load_secret
from shardfleet.spec.pool import Ticket
from shardfleet.text.display import one_line


def pool_secret() -> Secret:
    secret = load_secret(create=True)
    assert secret is not None
    return secret


def signed(ticket: Ticket, secret: Secret) -> Ticket:
    ticket = ticket.model_copy(update={"fingerprint": secret.fingerprint})
    return ticket.model_copy(update={"signature": _signature_of(ticket, secret)})


def _signature_of(ticket: Ticket, secret: Secret) -> str:
    return hmac.digest(secret.derive("tickets"), ticket.signed_text, "sha256").hex()


def flaw_in(ticket: Ticket, run_id: str, secret: Secret) -> str | None:
    """Why this run must not be served on this ticket."""
    if not ticket.signature:
        return "It is not signed."
    if ticket.fingerprint != secret.fingerprint:
        return (
            f"It is signed with the key {one_line(ticket.fingerprint)[:12]}, and the pool's is {secret.fingerprint}. "
            "Publish it with the pool's SHARDFLEET_SECRET."
        )
    is_genuine = hmac.compare_digest(ticket.signature.encode(), _signature_of(ticket, secret).encode())
    return None if is_genuine and run_id in ticket.runs else "Its ticket was altered after it was signed."


def withdraw(stores: RunStores, *, unless_snapshot: str | None) -> None:
    """Under the run's lock, before other code is published. The ledger is told first, as the hosts go by that."""
    record = stores.records.require_run()
    if record.ticket and record.ticket.snapshot != unless_snapshot:
        stores.ledger.set_ticket(None)
        stores.records.update_run(record.model_copy(update={"ticket": None}))


def present(stores: RunStores, ticket: Ticket) -> None:
    """Under the run's lock. From the record, any reconcile puts the ticket back in the ledger."""
    stores.records.confirm(stores.run_id)
    stores.records.update_run(stores.records.require_run().model_copy(update={"ticket": ticket}))
    stores.ledger.set_ticket(ticket)


def is_presented(stores: RunStores, ticket: Ticket) -> bool:
    """Whether the run's record still asks for what this ticket does."""
    record = stores.records.run()
    return bool(record and record.ticket and record.ticket.work == ticket.work)
