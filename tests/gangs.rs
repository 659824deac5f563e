//! Tests of multi-node jobs.

use nix::sys::signal::Signal;

use crate::fleet::*;

const ASK: &str =
    "touch $SUNWARD_CHECKPOINT_READY; while [ -e $SUNWARD_CHECKPOINT_READY ]; do sleep 0.02; done";

#[test]
fn ranks_meet_at_the_rendezvous_address() {
    let fleet = Fleet::start();
    let meet = "import os, socket, time\n\
        address = os.environ['MASTER_ADDR'], int(os.environ['PET_MASTER_PORT'])\n\
        if os.environ['NODE_RANK'] == '0': print('heard', socket.create_server(address).accept()[0].recv(9).decode())\n\
        else:\n \
            while (peer := socket.socket()).connect_ex(address): time.sleep(0.02)\n \
            peer.send(f\"{os.environ['PET_NODE_RANK']} of {os.environ['PET_NNODES']}\".encode())";
    fleet.write("meet.py", meet);

    let id = fleet.submit("--nodes 2", "python3 $TEST/meet.py");

    assert_eq!((fleet.wait(&id), fleet.logs(&id).as_str()), (0, "[0] heard 1 of 2\n"));
}

#[test]
fn when_one_rank_exits_3_the_others_stop_and_the_job_reports_3() {
    let fleet = Fleet::start();

    let id = fleet.submit("--nodes 2", "[ $NODE_RANK = 0 ] && { echo $$ > $TEST/pid; sleep 600; }; until [ -s $TEST/pid ]; do sleep 0.02; done; exit 3");

    assert_eq!((fleet.wait(&id), fleet.attempts(&id).as_str()), (3, "tokyo failed"));
    assert!(!is_alive(&fleet.read("pid")));
}

#[test]
fn a_gang_that_loses_a_node_resumes_from_every_ranks_part_with_no_retry_spent() {
    let fleet = Fleet::start();
    let script = format!(
        "cd $SUNWARD_CHECKPOINT_DIR; [ $SUNWARD_ATTEMPT = 1 ] || {{ echo found $(cat shard-*); exit; }}
        trap 'exit 3' TERM; echo $NODE_RANK > shard-$NODE_RANK; touch $TEST/barrier-$NODE_RANK
        if [ $NODE_RANK = 0 ]; then until [ -e $TEST/barrier-1 ]; do sleep 0.02; done; {ASK}; fi
        sleep 600 & wait"
    );
    let id = fleet.submit("--nodes 2 --gpus 8 --resumable --regions lima", &script);
    eventually("a checkpoint", || fleet.status(&id)["checkpoint"].as_object().map(drop));

    fleet.reclaim_a_node();

    assert_eq!((fleet.wait(&id), fleet.attempts(&id).as_str()), (0, "lima reclaimed, lima succeeded"));
    assert_eq!(fleet.logs(&id).matches("found 0 1\n").count(), 2);
}

#[test]
fn a_gang_that_asks_for_a_checkpoint_is_not_held_up_by_an_outage() {
    let fleet = Fleet::start();
    let script = format!(
        "echo ready; [ $NODE_RANK = 0 ] && {{ until [ -e $TEST/go ]; do sleep 0.02; done; {ASK}; echo on > $TEST/went; }}; sleep 600"
    );
    let id = fleet.submit("--nodes 2", &script);
    fleet.await_log(&id, "[0] ready");

    fleet.signal("region/tokyo", Signal::SIGSTOP);
    fleet.write("go", "");
    fleet.await_file("went");
    fleet.signal("region/tokyo", Signal::SIGCONT);

    assert_eq!(fleet.attempts(&id), "tokyo running");
}
