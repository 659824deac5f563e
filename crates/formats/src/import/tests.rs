use super::*;

const HEADER: &str = "JobID|JobName|Account|Partition|State|Submit|Start|Elapsed|Timelimit|NNodes|AllocTRES";

fn import(text: &str) -> Result<Imported, String> {
    parse(text, None, Tz::Asia__Tokyo, &Assumptions::default()).map_err(|problem| problem.to_string())
}

/// Imports `rows` below `HEADER`. `@9` in a row stands for nine o'clock on a fixed day.
fn sacct(rows: &str) -> Imported {
    let times = (0..10).fold(rows.to_owned(), |rows, hour| {
        rows.replace(&format!("@{hour}"), &format!("2027-01-04T0{hour}:00:00"))
    });
    import(&format!("{HEADER}\n{times}")).unwrap()
}

fn jobs(imported: &Imported) -> Vec<String> {
    let line = |job: &JobRow| {
        let JobRow { id, team, class, nodes, gpus_per_node, runtime, time_limit, .. } = job;
        format!("{id} {team} {class} {nodes}x{gpus_per_node} {runtime}/{time_limit}")
    };
    imported.jobs.iter().map(line).collect()
}

fn skips(imported: &Imported) -> Vec<(Skipped, usize, u64)> {
    imported.skipped.0.iter().map(|(why, count)| (why.clone(), count.rows, count.first_line)).collect()
}

#[test]
fn slurms_jobs_are_read_and_the_rest_is_counted() {
    let imported = sacct(
        "1|a|NLP|gpu|COMPLETED|@9|@9|1-02:00:00|2-00:00:00|2|gres/gpu:h100=8,gres/gpu=8,gres/gpumem=80G,node=2
        1.batch|batch|nlp||COMPLETED|@9|@9|1-02:00:00||1|gres/gpu=4
        2_7|b|vision|gpu|CANCELLED by 0|@9|@9|05:00|UNLIMITED|1|gres/gpu:a100=1,gres/gpu:h100=1
        3|jupyter-lab|vision|gpu|TIMEOUT|@9|@9|01:00:20|01:00:00|1|gres/gpu=1
        4|c|vision|low|FAILED|@9|@9|3-00:00:00|Partition_Limit|2|gres/gpu=3
        5|d|nlp|cpu|COMPLETED|@9|@9|00:10:00|01:00:00|1|cpu=4
        6|e|nlp|gpu|RUNNING|@9|@9|00:10:00|01:00:00|1|gres/gpu=1
        7_[1-20%4]|f|nlp|gpu|PENDING|@9|Unknown|00:00:00|01:00:00|1|
        8|g|nlp|gpu|CANCELLED by 1000|@9|None|00:00:00|01:00:00|1|",
    );

    assert_eq!(
        jobs(&imported),
        [
            "1 nlp training 2x4 1d2h/2d",
            "3 vision development 1x1 1h20s/1h20s",
            "4 vision batch 2x2 3d/4d",
            "2_7 vision tuning 1x2 5m/1d"
        ]
    );
    assert_eq!(imported.jobs[0].submit.to_string(), "2027-01-04T00:00:00.000Z");
    assert_eq!(imported.jobs[0].deadline.unwrap().to_string(), "2027-01-06T04:00:00.000Z");
    assert_eq!(
        skips(&imported),
        [
            (Skipped::Step, 1, 3),
            (Skipped::Unfinished, 2, 8),
            (Skipped::NeverRan, 1, 10),
            (Skipped::NoGpus, 1, 7)
        ]
    );
}

#[test]
fn a_requeued_job_is_one_job_and_a_reused_id_is_two() {
    let imported = sacct(
        "1|a|t|gpu|COMPLETED|@3|@4|02:00:00|08:00:00|1|gres/gpu=1
        1|a|t|gpu|RUNNING|@3|@4|01:00:00|08:00:00|1|gres/gpu=1
        1|a|t|gpu|REQUEUED|@1|@2|01:00:00|08:00:00|1|gres/gpu=1
        2|b|t|gpu|COMPLETED|@2|@2|01:00:00|08:00:00|1|gres/gpu=2
        2|c|t|gpu|COMPLETED|@7|@7|01:00:00|08:00:00|1|gres/gpu=1
        3|d|t|gpu|NODE_FAIL|@1|@1|01:00:00|08:00:00|1|gres/gpu=1
        3|d|t|gpu|PENDING|@2|Unknown|00:00:00|08:00:00|1|",
    );

    assert_eq!(
        jobs(&imported),
        ["1 t training 1x1 3h/8h", "2 t training 1x2 1h/8h", "2#6 t training 1x1 1h/8h"]
    );
    assert_eq!(skips(&imported), [(Skipped::Repeated, 1, 3), (Skipped::Unfinished, 1, 7)]);
    assert_eq!(imported.peak, Some(Gpus::whole(3)));
}

#[test]
fn a_name_may_hold_bars_quotes_and_line_ends() {
    for name in ["a|b||c", "\"a", "a\nb", "a|\n|b"] {
        let row = |id| format!("{id}|{name}|t|gpu|COMPLETED|@1|@1|01:00:00|08:00:00|1|gres/gpu=1\n");

        assert_eq!(
            jobs(&sacct(&(row(1) + &row(2)))),
            ["1 t training 1x1 1h/8h", "2 t training 1x1 1h/8h"],
            "{name}"
        );
    }
}

#[test]
fn a_bar_is_put_in_the_column_that_leaves_the_rest_readable_or_else_refused() {
    let text = "JobID|JobName|Submit|Elapsed|Constraints|AllocTRES|\n1|a|2027-01-04T09:00:00|01:00|a100|h100|gres/gpu=1|";
    assert_eq!(jobs(&import(text).unwrap()), ["1 default training 1x1 1m/1d"]);

    let text = "JobID|JobName|Account|Comment|Submit|Elapsed|AllocTRES\n1|a|b|c|d|2027-01-04T09:00:00|01:00|gres/gpu=1";
    assert!(import(text).err().unwrap().contains("line 2: has a | in one of jobname, comment"));
}

#[test]
fn missing_columns_are_reported_with_the_sacct_command() {
    for (text, expected) in [
        ("JobID|JobName|Submit\n1|a|2027-01-04T09:00:00", "lacks these columns: elapsed, gpus"),
        ("JobID   JobName\n------- -------\n1       a", "aligned for people"),
    ] {
        let error = import(text).err().unwrap();
        assert!(error.contains(expected), "{error}");
        assert!(error.contains("sacct --allusers"), "{error}");
    }
}

#[test]
fn a_rare_bad_row_is_skipped_and_many_are_refused() {
    let rows = |good| (0..good).map(|id| format!("{id},2027-01-04 09:00,60,1\n")).collect::<String>();
    let text = |good| format!("id,submit,duration,gpus\n{}x,01/02/2027,60,1", rows(good));

    assert!(matches!(skips(&import(&text(100)).unwrap())[..], [(Skipped::Unreadable(_), 1, 102)]));
    assert!(
        import(&text(10)).err().unwrap().starts_with("line 12: `submit`: \"01/02/2027\" may have the day")
    );
}

#[test]
fn a_csv_is_read_by_its_columns_usual_names_and_its_text_is_no_formula() {
    let text = "Our jobs\nJob ID;User;Submit Time;Start Time;End Time;Num GPUs
        =1+1;@Ana Ö;04.01.2027 09:00;04.01.2027 09:30;04.01.2027 11:00;0,5
        big;;4 Jan 2027 10:00;January 4, 2027, 10:00 AM;04.01.2027 11:00;20";

    assert_eq!(
        jobs(&import(text).unwrap()),
        ["x-1+1 x-ana-f6 training 1x0.5 1h30m/1d", "big default training 3x7 1h/1d"]
    );
}

#[test]
fn a_workload_log_is_read_from_its_own_start() {
    let imported = import(
        "; UnixStartTime: 1000000000
        1 60 5 100 16 -1 -1 16 600 -1 1 3 2 -1 1 -1 -1 -1
        1 60 5 40 16 -1 -1 16 600 -1 2 3 2 -1 1 -1 -1 -1
        2 90 0 30.5 -1 -1 -1 2 -1 -1 0 3 -1 -1 0 -1 -1 -1
        3 95 -1 -1 -1 -1 -1 2 -1 -1 5 3 2 -1 1 -1 -1 -1",
    )
    .unwrap();

    assert_eq!(
        jobs(&imported),
        ["1 group-2 training 2x8 1m40s/10m", "2 default development 1x2 30s500ms/1d"]
    );
    assert_eq!(imported.jobs[0].submit.millis(), 1_000_000_060_000);
    assert_eq!(skips(&imported), [(Skipped::Step, 1, 3), (Skipped::NeverRan, 1, 5)]);
}

#[test]
fn an_empty_cell_is_not_taken_for_one_node() {
    let error = import("submit,runtime_s,nodes,gpus_per_node\n2027-01-04 09:00,60,,8").err().unwrap();

    assert!(error.starts_with("line 2: `nodes`: must be at least 1"), "{error}");
}

#[test]
fn a_spreadsheet_is_read_by_the_order_that_its_dates_show_and_without_its_totals() {
    let imported =
        import("ID;Submit;Duration;GPUs\nb;25/12/2026 09:00;1:30:00;2\na;01/12/2026 09:00;60;1\nTotal;;;3")
            .unwrap();

    assert_eq!(jobs(&imported), ["a default training 1x1 1m/1d", "b default training 1x2 1h30m/1d"]);
    assert_eq!(imported.jobs[0].submit.to_string(), "2026-12-01T00:00:00.000Z");
    assert_eq!(skips(&imported), [(Skipped::Total, 1, 4)]);
}

#[test]
fn only_slurm_is_known_to_mean_minutes_and_seconds() {
    let error = import("submit,duration,gpus\n2027-01-04 09:00,1:30,1").err().unwrap();

    assert!(error.starts_with("line 2: `duration`: \"1:30\" may be hours and minutes"), "{error}");
}

#[test]
fn the_peak_uses_the_latest_record_of_a_run_in_any_row_order() {
    let mut rows = [
        "1|a|t|gpu|RUNNING|@1|@1|00:30:00|08:00:00|1|gres/gpu=1",
        "2|b|t|gpu|COMPLETED|@2|@2|01:00:00|08:00:00|1|gres/gpu=2",
        "1|a|t|gpu|COMPLETED|@1|@1|03:00:00|08:00:00|1|gres/gpu=1",
    ];
    for _ in 0..2 {
        assert_eq!(sacct(&rows.join("\n")).peak, Some(Gpus::whole(3)));
        rows.reverse();
    }
}

#[test]
fn an_elapsed_column_alone_does_not_mark_a_file_as_slurms() {
    let error =
        import("name,submit,Elapsed,GPUs\na,2027-01-04 09:00,1:30,8").map(drop).unwrap_err().to_string();

    assert!(error.contains("write it as 1:30:00"), "{error}");
}
