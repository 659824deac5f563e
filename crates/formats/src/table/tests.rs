use chrono_tz::Tz;

use super::*;

fn prices(text: &str) -> Result<Vec<f64>, String> {
    parse(text, &[&["gpu_model"], &["usd"]], |row| row.require("usd", |row, column| row.number(column, 1e9)))
        .map_err(|error| error.to_string())
}

#[test]
fn a_file_as_people_save_it_reads_as_a_clean_one() {
    let files = [
        "gpu_model,usd\nh100,6.25\na10,1234.5\n",
        "Prices, July\n\nGPU Model ; USD\nh100;6,25\n;\na10;1.234,5",
        "sep=\t\nusd\tgpu-model\tnote\n$6.25\th100\tx\n\n1 234.5\ta10\t\t\n",
        "\"gpu_model\",\"usd\"\nh100, 6.25\ngpu_model,usd\na10,\"1,234.50\"\n",
    ];
    for text in files {
        assert_eq!(prices(text), Ok(vec![6.25, 1234.5]), "{text}");
    }
}

#[test]
fn an_ambiguous_cell_is_refused_with_its_line() {
    let error = prices("Title\ngpu_model;usd\n\n\nh100;1,234\n").unwrap_err();
    assert_eq!(
        error,
        "line 5: `usd`: \"1,234\" may be thousands or a decimal; write it without grouping, or with a fourth decimal"
    );
    assert!(
        prices("gpu_model,usd\nh100,6,25\n").unwrap_err().starts_with("line 2: has 3 cells under 2 columns")
    );
}

#[test]
fn a_missing_column_is_named() {
    assert_eq!(prices("gpu_model,price\n").unwrap_err(), "line 1: the header lacks these columns: usd");
}

/// Reads `cells`, which are separated by ` / `, as the `usd` column of a semicolon-separated file.
fn amounts(cells: &str) -> Result<Vec<f64>, String> {
    prices(&format!("usd;gpu_model\n{}", cells.replace(" / ", "\n")))
}

/// Reads `cells` as `amounts` does, but as times. A time without an offset is in Berlin.
fn times(cells: &str) -> Result<Vec<String>, String> {
    let mut times = LocalTimes::new(Tz::Europe__Berlin);
    let text = format!("time;note\n{}", cells.replace(" / ", "\n"));
    let times = parse(&text, &[&["time"], &["note"]], |row| times.read(row, "time"));
    let brief = |time: &sunward_domain::Timestamp| time.to_string().replace(":00.000Z", "");
    Ok(times.map_err(|error| error.to_string())?.iter().map(brief).collect())
}

#[test]
fn totals_joined_files_and_spaced_quotes_change_nothing() {
    for text in [
        "gpu_model,usd\nh100,6.25\n\u{feff}GPU  model,USD\na10, \"1234.5\"\n",
        "gpu_model,usd,note\nh100,6.25,\"two\nlines, \"\"quoted\"\"\"\na10,1234.5,5\" tall\n",
        "usd,gpu_model,nodes\n6.25,h100,1\n1234.5,a10,2\nTotal:,,3\n",
    ] {
        assert_eq!(prices(text), Ok(vec![6.25, 1234.5]), "{text}");
    }
    assert_eq!(prices("gpu_model,usd\ntotal,2\n"), Ok(vec![2.0]));
    assert!(prices("usd,gpu_model\nTotal,h100\n").is_err());
}

#[test]
fn a_quote_left_open_does_not_swallow_rows() {
    for rest in ["a10,2,\n", "a10,2,\"old\nl4,3,\n"] {
        let error = prices(&format!("gpu_model,usd,note\nh100,1,\"new\n{rest}")).unwrap_err();
        assert!(error.starts_with("line 2: has a quote that is not closed"), "{error}");
    }
}

#[test]
fn other_cells_decide_the_decimal_mark() {
    assert_eq!(amounts("1.205 / 2.25"), Ok(vec![1.205, 2.25]));
    assert_eq!(amounts("1,205 / 0,125"), Ok(vec![1.205, 0.125]));
    assert_eq!(amounts("2.048 / 1,205 / 1.250,5"), Ok(vec![2048.0, 1.205, 1250.5]));
    assert_eq!(prices("gpu_model,usd\nh100,1.205\n"), Ok(vec![1.205]));
    for cells in ["1.205 / 2", "+1,205", "1.205 / 2,25", "1,205 / 2,25 / 2.25"] {
        assert!(amounts(cells).unwrap_err().contains("may be thousands or a decimal"), "{cells}");
    }
}

#[test]
fn a_malformed_number_is_not_read_as_grouped_thousands() {
    assert_eq!(amounts("1'234.5 / 1,23,456 / 1,5E+03"), Ok(vec![1234.5, 123_456.0, 1500.0]));
    for cell in ["6.2.5", "6,,25", "6 25", "1.5,25", "25.12.2026"] {
        assert!(amounts(cell).unwrap_err().contains("is not a number"), "{cell}");
    }
}

#[test]
fn a_time_reads_alike_in_every_spelling() {
    for cell in [
        "25/12/2026 14:00",
        "12/25/2026 2:00\u{202f}pm",
        "25-12-2026 13:00:00Z",
        "2026/12/25 22:00 +0900",
        "2026-12-25 22:00:00+09",
        "25.12.2026 13:00 UTC",
        "Fri, 25 Dec 2026 13:00:00 GMT",
        "25 DEC 2026, 14:00",
        "1798203600.0",
        "1798203600000",
    ] {
        assert_eq!(times(cell), Ok(vec!["2026-12-25T13:00".to_owned()]), "{cell}");
    }
}

#[test]
fn other_cells_decide_the_order_of_day_and_month() {
    let first = |cells| times(cells).unwrap().remove(0);

    assert_eq!(first("01/02/2026 13:00 / 25/12/2026 13:00"), "2026-02-01T12:00");
    assert_eq!(first("01/02/2026 13:00 / 12/25/2026 13:00"), "2026-01-02T12:00");
    assert_eq!(first("01.02.2026 13:00"), "2026-02-01T12:00");
}

#[test]
fn an_ambiguous_time_is_refused_with_a_hint() {
    for (cells, cause) in [
        ("01/02/2026 / 03/02/2026", "may have the day or the month first; write dates as 2027-01-31"),
        ("01/02/2026 / 25/12/2026 / 12/25/2026", "its column has both orders"),
        ("25-12-26 09:00:00Z", "has a year of two digits"),
        ("46183,375", "a spreadsheet's count of days"),
        ("2026060113 / 2026060124", "may be Unix seconds or a date and an hour"),
        ("2026-06-01 13:00 CST", "is not a time"),
    ] {
        let error = times(cells).unwrap_err();
        assert!(error.starts_with("line 2: `time`"), "{error}");
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_comment_may_hold_the_separator_but_a_row_that_may_be_commented_out_is_refused() {
    assert_eq!(prices("gpu_model,usd\n# of July, in dollars\nh100,6\n"), Ok(vec![6.0]));
    assert_eq!(prices("gpu_model,usd\n#1,6\n#2,7\n"), Ok(vec![6.0, 7.0]));
    assert!(
        prices("gpu_model,usd\nh100,6\n#a10,7\n")
            .unwrap_err()
            .starts_with("line 3: may be a comment or a row")
    );
}
