#!/usr/bin/env bash
# Plants one bug at a time in a copy of the source, and fails unless the checker of the fault simulation
# says which promise it breaks. An argument is a regular expression that selects the bugs by name.
set -euo pipefail
cd "$(dirname "$0")/.."
source=$PWD
selected=${1:-.}
copy=$source/target/planted/source
export CARGO_TARGET_DIR=$source/target/planted CARGO_PROFILE_DEV_DEBUG=false SUNWARD_CHAOS_SEEDS=200
rm -rf "$copy"
mkdir -p "$copy"
cp -r Cargo.* bench crates models policies tests topology "$copy"
cd "$copy"

missed=0
plant() {
    local name=$1 promise=$2 file=crates/$3 right=$4 wrong=$5 text said
    [[ $name =~ $selected ]] || return 0
    text=$(<"$file")
    [[ $text == *"$right"* ]] || { echo "$file no longer has: $right" >&2 && exit 1; }
    printf '%s\n' "${text/"$right"/"$wrong"}" >"$file"
    said=$(cargo test --locked -p sunward-simulator --test scenarios seven_promises 2>&1 || true)
    cp "$source/$file" "$file"
    if ! grep -m 1 -E "promise $promise is broken" <<<"$said" | cut -c 1-120 | sed "s/^/$name: /"; then
        echo "NOT CAUGHT as a breach of promise $promise: $name" >&2
        grep -A 1 -E '^error|panicked|^test result' <<<"$said" | cut -c 1-200 >&2
        missed=1
    fi
}

plant "answering before the sync" '[126]' simulator/src/world/crashes.rs \
    'effects.tasks.truncate(done.saturating_sub(1 + effects.messages.len()));' ''
plant "acknowledging a job that is stored later" 1 scheduler/src/region/state/jobs/mod.rs \
    'self.dirty.insert(job.id.clone());' ''
plant "accepting a stale epoch" 2 scheduler/src/region/state/jobs/mod.rs \
    '(progress.epoch, progress.revision) <= (known.progress.epoch, known.progress.revision)' \
    'progress.revision == known.progress.revision'
plant "taking back a job whose offer was accepted" 2 scheduler/src/region/controllers/outbound.rs \
    'if accepted {' 'if accepted && !id.serial.is_multiple_of(7) {'
plant "running an exclusive job without a permit" 2 scheduler/src/region/rules/orders.rs \
    '.map(|length| Permits {' '.filter(|_| false).map(|length| Permits {'
plant "handing over before the copy is verified" 3 scheduler/src/region/state/inbound.rs \
    '.all(|files| self.copied.contains(&files))' '.all(|files| self.requested.contains(&files))'
plant "counting an echo each time that it arrives" 4 scheduler/src/cluster/mod.rs \
    '!std::mem::take(&mut self.awaits_echo) ||' ''
plant "crossing an unlawful hub" 5 domain/src/fit.rs \
    'self.check_jurisdiction(&topology.hub.jurisdictions,' 'self.check_jurisdiction(&region.jurisdictions,'
plant "forgetting a lease" 6 scheduler/src/region/controllers/autoscaler.rs \
    'leasing::release(' 'leasing::end('
plant "forgetting the lease of a silent node" 6 scheduler/src/region/controllers/nodes.rs \
    'leasing::release(' 'leasing::end('
plant "starting on a GPU whose last job is still dying" 6 scheduler/src/node/mod.rs \
    'order.run.shape.gpus.share() <= 1000' 'order.run.shape.gpus.share() <= 9000'
plant "taking a job back without waiting for every region" 2 scheduler/src/region/controllers/ownership.rs \
    '&& self.members().all(|peer| self.has_acknowledged(peer))' ''
plant "giving an id again after a restore" 1 scheduler/src/region/interface/stored.rs \
    'counters.last_job = skip(counters.last_job, JOBS_PER_SECOND);' ''
plant "running a job again that ended just before a wipe" 2 scheduler/src/region/rules/fate.rs \
    'is_outdated || has_run_since || has_vanished' 'is_outdated || (has_run_since && has_vanished)'
plant "collecting the files of finished jobs that are on disk" 3 scheduler/src/region/rules/retention.rs \
    'if keeps_files(env, job) {' 'if keeps_files(env, job) && jobs.get(&job.id).is_some() {'
plant "obeying a leader that has been replaced" '[1-6]' scheduler/src/link/mod.rs \
    'if frame.session < self.peer_session {' 'if frame.session < self.peer_session {
            self.peer_session = 0;
        }
        if false {'
plant "collecting without asking the other regions" 3 scheduler/src/gc/mod.rs \
    '.chain(others)' '.chain(others.take(0))'
plant "deleting on the first sweep" 3 scheduler/src/gc/sweep.rs \
    'let was_condemned = self.unmarked.remove(&key);' 'let was_condemned = self.unmarked.remove(&key) | true;'
plant "sweeping although a region did not answer" 3 scheduler/src/gc/mod.rs \
    'if now < since + self.settings.wait_for_region {' 'if now < since {'
plant "deleting released files that a job still needs" 3 scheduler/src/gc/marking.rs \
    'teams.contains(&team))' '!teams.contains(&team))'
plant "freeing the GPUs of a running job when the store is full" 6 scheduler/src/region/state/attempts/live.rs \
    '&& self.all(nodes, |status| status.exit.is_some())' ''
exit $missed
