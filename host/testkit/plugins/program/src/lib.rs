//! A `wasi:cli` command whose stdin is a verb and its argument, such as `read notes/a.txt`.

use wasip2::cli::{environment, exit, stderr, stdin, stdout};
use wasip2::filesystem::preopens;
use wasip2::filesystem::types::{Descriptor, DescriptorFlags, ErrorCode, OpenFlags, PathFlags};

pub struct Program;

#[cfg(target_family = "wasm")]
wasip2::cli::command::export!(Program);

fn open(path: &str, how: OpenFlags, flags: DescriptorFlags) -> Result<Descriptor, ErrorCode> {
    let (folder, _) = preopens::get_directories().pop().ok_or(ErrorCode::NoDevice)?;
    folder.open_at(PathFlags::SYMLINK_FOLLOW, path, how, flags)
}

fn perform(verb: &str, argument: &str) -> Result<String, ErrorCode> {
    let readable = || open(argument, OpenFlags::empty(), DescriptorFlags::READ);
    Ok(match verb {
        "args" => environment::get_arguments().join(" "),
        "env" => environment::get_environment()
            .into_iter()
            .filter(|(name, _)| name == argument)
            .map(|(_, value)| value)
            .collect(),
        "random" => wasip2::random::random::get_random_u64().to_string(),
        "folders" => preopens::get_directories().into_iter().map(|(_, name)| name).collect(),
        "read" => String::from_utf8_lossy(&readable()?.read(1 << 16, 0)?.0).into(),
        "date" => format!("{:?}", readable()?.stat()?.data_modification_timestamp),
        "list" => {
            let listing = readable()?.read_directory()?;
            let entries = std::iter::from_fn(|| listing.read_directory_entry().ok()?);
            entries.map(|entry| entry.name).collect::<Vec<_>>().join(" ")
        }
        "write" => {
            open(argument, OpenFlags::CREATE, DescriptorFlags::WRITE)?.write(b"changed", 0)?.to_string()
        }
        "exit" => {
            let _ = stdout::get_stdout().blocking_write_and_flush(b"leaving\n");
            let _ = stderr::get_stderr().blocking_write_and_flush(argument.as_bytes());
            exit::exit(if argument.is_empty() { Ok(()) } else { Err(()) });
            unreachable!("the host ends the program")
        }
        _ => return Err(ErrorCode::Unsupported),
    })
}

impl wasip2::exports::cli::run::Guest for Program {
    fn run() -> Result<(), ()> {
        let task = String::from_utf8(stdin::get_stdin().blocking_read(4_096).map_err(drop)?).map_err(drop)?;
        let (verb, argument) = task.split_once(' ').unwrap_or((&task, ""));
        let answer = perform(verb, argument).unwrap_or_else(|error| error.name().into());
        stdout::get_stdout().blocking_write_and_flush(format!("{answer}\n").as_bytes()).map_err(drop)
    }
}
