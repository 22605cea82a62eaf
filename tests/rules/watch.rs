//! Following a file as it changes on disk.

use std::io::Write;
use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use tickgate::ManualClock;
use tickgate::rules::Rules;

use crate::support::{ANYONE, file, folder, remaining};

const LONG: Duration = Duration::from_secs(20);

fn with_quota(count: u32) -> String {
    file(&format!("quota = '{count}/day'"))
}

/// The rules, and the outcome of each reload.
fn watch(path: &Path) -> (Rules, Receiver<Result<(), String>>) {
    let (sender, reloads) = channel();
    let builder = Rules::builder().clock(ManualClock::new());
    let rules =
        builder.on_reload(move |result| _ = sender.send(result.map_err(ToString::to_string)));
    let rules = rules.load(path).unwrap();
    rules.watch(path).unwrap();
    (rules, reloads)
}

#[test]
fn a_rename_is_followed_and_a_mistake_is_reported() {
    let folder = folder("renamed");
    let (path, next) = (folder.join("rules.toml"), folder.join("next"));
    std::fs::write(&path, with_quota(1)).unwrap();
    let (rules, reloads) = watch(&path);

    std::fs::write(&path, file("qouta = '2/day'")).unwrap();
    assert!(reloads.recv_timeout(LONG).unwrap().unwrap_err().contains("line 2"));
    assert_eq!(remaining(&rules, ANYONE), 1);
    std::fs::write(&next, with_quota(3)).unwrap();
    std::fs::rename(&next, &path).unwrap();
    assert_eq!((reloads.recv_timeout(LONG), remaining(&rules, ANYONE)), (Ok(Ok(())), 3));

    drop(rules);
    assert_eq!(reloads.recv_timeout(LONG), Err(RecvTimeoutError::Disconnected));
}

#[test]
fn a_file_that_goes_and_returns_with_the_same_size_and_time_is_followed() {
    let (path, time) = (folder("returned").join("rules.toml"), std::time::UNIX_EPOCH);
    let write = |count| {
        let mut next = std::fs::File::create(path.with_extension("next")).unwrap();
        next.write_all(with_quota(count).as_bytes()).unwrap();
        next.set_modified(time).unwrap();
        std::fs::rename(path.with_extension("next"), &path).unwrap();
    };
    write(1);
    let (rules, reloads) = watch(&path);
    write(2);
    assert_eq!((reloads.recv_timeout(LONG), remaining(&rules, ANYONE)), (Ok(Ok(())), 2));
    std::fs::remove_file(&path).unwrap();
    assert!(reloads.recv_timeout(LONG).unwrap().unwrap_err().contains("rules.toml: "));
    write(3);
    assert_eq!((reloads.recv_timeout(LONG), remaining(&rules, ANYONE)), (Ok(Ok(())), 3));
}

#[cfg(unix)]
#[test]
fn a_config_maps_swap_of_symlinks_is_followed() {
    use std::os::unix::fs::symlink;

    let folder = folder("config_map");
    let publish = |version: &str, count| {
        std::fs::create_dir(folder.join(version)).unwrap();
        std::fs::write(folder.join(version).join("rules.toml"), with_quota(count)).unwrap();
        symlink(version, folder.join("..data_tmp")).unwrap();
        std::fs::rename(folder.join("..data_tmp"), folder.join("..data")).unwrap();
    };
    publish("..v1", 1);
    symlink("..data/rules.toml", folder.join("rules.toml")).unwrap();
    let (rules, reloads) = watch(&folder.join("rules.toml"));
    publish("..v2", 2);
    assert_eq!((reloads.recv_timeout(LONG), remaining(&rules, ANYONE)), (Ok(Ok(())), 2));
}

#[test]
fn a_write_that_stalls_is_not_loaded_halfway() {
    let path = folder("stalled").join("rules.toml");
    std::fs::write(&path, with_quota(1) + "login = []").unwrap();
    let (rules, reloads) = watch(&path);

    let mut writer = std::fs::File::create(&path).unwrap();
    writer.write_all(with_quota(2).as_bytes()).unwrap();
    assert!(reloads.recv_timeout(Duration::from_millis(400)).is_err());
    writer.write_all(b"login = []").unwrap();
    assert_eq!(reloads.recv_timeout(LONG), Ok(Ok(())));
    assert_eq!((rules.resources().len(), remaining(&rules, ANYONE)), (2, 2));
}
