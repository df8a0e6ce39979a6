"""From each shard's decision to the tasks that carry it out."""

from collections.abc import Set
from dataclasses import dataclass

from shardfleet.output.records import key_of
from shardfleet.planning.code_check import CodeCheck
from shardfleet.planning.input_check import InputCheck, Listing
from shardfleet.planning.judge import Judged
from shardfleet.planning.salvage import Salvage
from shardfleet.planning.staleness import Action, CodeState, InputState, OutputState, Staleness
from shardfleet.planning.tasks import Tasks
from shardfleet.spec.shard_spec import ShardSpec

NOT_OURS = (OutputState.FOREIGN, OutputState.ADOPTED)


@dataclass
class TaskMaker:
    tasks: Tasks
    inputs: InputCheck
    code: CodeCheck
    salvage: Salvage
    failure_keys: Set[str]  # of the shards that have failed, and are not to be tried again

    def add_discovered(self, judged: Judged) -> ShardSpec:
        """Returns the shard as it is to be listed."""
        action = judged.decision.action
        if action is Action.MAKE:
            return self._add_unfinished(judged)
        self._add_findings(judged)
        if action is Action.KEEP:
            return self._add_kept(judged)
        self._add_going(judged)  # a dead URL is still listed, and so is tried again
        self.tasks.remade.append(judged.today.id)
        self._add_to_make(judged, is_changed=True)
        return judged.today

    def add_left_behind(self, judged: Judged, *, records_orphan: bool) -> None:
        shard_id = judged.today.id
        if judged.facts.output is OutputState.ABSENT:
            self.tasks.dropped.append(shard_id)
            return
        self._add_findings(judged)
        if judged.decision.action is Action.REMOVE:
            self._add_going(judged)
            self.tasks.removed.append(shard_id)
            return
        self.tasks.kept += 1
        if judged.facts.output in NOT_OURS:
            self.tasks.adopted.append(shard_id)
        if records_orphan:
            self.tasks.orphans.append(shard_id)

    def add_replaced(self, judged: Judged) -> None:
        self._add_findings(judged)
        self._add_going(judged)
        self.tasks.stale_versions.update(judged.made.versions)
        self.tasks.replaced += 1

    def _add_unfinished(self, judged: Judged) -> ShardSpec:
        shard, stored, listing = judged.today, judged.stored, judged.listing
        is_changed = listing in (Listing.OTHER, Listing.FEWER) or not self.code.is_published
        if stored is None:
            self.tasks.added += 1
        elif is_changed:
            self.tasks.outdated.append(shard.id)
        elif listing is Listing.RESIGNED:
            self.tasks.resigned.append(shard.id)
        elif listing is Listing.TOUCHED:
            # Work under way is probably good. With the old stamp in the list, the next plan will check it.
            shard = stored
        self._add_to_make(judged, is_changed=is_changed)
        return shard

    def _add_to_make(self, judged: Judged, *, is_changed: bool) -> None:
        shard = judged.today
        if shard.is_awaited:
            self.tasks.awaited.append(shard.id)
        elif self.salvage.consider(shard, judged.name, is_changed=is_changed):
            self.tasks.restored.append(shard.id)
        elif self.failure_keys and not is_changed and key_of(shard.id) in self.failure_keys:
            self.tasks.failed.add(shard.id)
        elif not judged.is_held_back:
            self.tasks.to_make.add(shard)

    def _add_kept(self, judged: Judged) -> ShardSpec:
        shard, made, facts = judged.today, judged.made, judged.facts
        tasks = self.tasks
        tasks.kept += 1
        if made.part:
            counts = made.part["counts"]
            tasks.kept_rows += int(counts.get("rows_in", 0) - counts.get("rows_failed", 0))
        if facts.output in (*NOT_OURS, OutputState.DAMAGED):
            tasks.adopted.append(shard.id)
        if facts.output is OutputState.DAMAGED:
            tasks.disowned.append(shard.id)
        if facts.version is not CodeState.SAME and facts.inputs is not InputState.GONE:
            tasks.kept_versions.update(key for key in made.versions if self.code.differences(key))
        if facts.inputs is InputState.KEPT:
            tasks.kept_inputs[shard.id] = self.inputs.kept_hash(shard.id)
        elif facts.inputs is InputState.CHANGED:
            tasks.kept_inputs[shard.id] = self.inputs.input_hash(shard) if made.input_hash else None
        self.inputs.row_hashes.pop(shard.id, None)
        if facts.inputs in (InputState.GONE, InputState.FEWER):
            tasks.orphans.append(shard.id)
            return judged.stored or shard
        if judged.listing is not Listing.SAME:
            tasks.relisted += 1
        return shard

    def _add_going(self, judged: Judged) -> None:
        if Staleness.GONE in judged.decision.causes:
            self.tasks.gone.append(judged.today.id)
        if judged.facts.output in NOT_OURS and judged.decision.action is Action.REMAKE:
            self.tasks.irreplaceable.append(judged.name)
        elif judged.made.part and judged.facts.output is OutputState.INTACT:
            self.salvage.going.append(judged.made.part)

    def _add_findings(self, judged: Judged) -> None:
        facts, decision = judged.facts, judged.decision
        tasks = self.tasks
        tasks.unanswered |= decision.unanswered
        for cause in decision.causes:
            is_old_news = cause is Staleness.GONE and facts.is_known_orphan and decision.action is Action.KEEP
            if not is_old_news:
                tasks.findings[cause].add(_named_for(cause, judged))
        if not decision.causes.isdisjoint({Staleness.CODE, Staleness.RECIPE}):
            tasks.stale_versions.update(judged.made.versions)
        if facts.inputs is InputState.FEWER and Staleness.GONE in decision.unanswered:
            tasks.thinned_groups += 1


def _named_for(cause: Staleness, judged: Judged) -> list[str]:
    """What a message should name: the output, or the inputs that have changed or gone."""
    if cause not in (Staleness.INPUT, Staleness.GONE):
        return [judged.name]
    today = judged.today
    if judged.facts.inputs is InputState.GONE:
        sources = set(today.inputs)
    else:
        sources = set(judged.stored.inputs if judged.stored else ()).symmetric_difference(today.inputs)
    return sorted({source.shown for source in sources}) or [today.id]
