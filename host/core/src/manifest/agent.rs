//! The `[agent]` table.

use super::{Checked, check_env_name, each, inside_path, schema};
use crate::source::Origin;
use crate::target::{Agent, Program, Service};

pub fn agent(agent: schema::Agent, services: &[Service], origin: Origin) -> Checked<Agent> {
    let program = match (agent.component, agent.command) {
        (Some(component), None) => Program::Component(inside_path(&component, &origin.key("component"))?),
        (None, Some(command)) if command.is_empty() => {
            return Err(origin.key("command").error("the command is empty"));
        }
        (None, Some(command)) => Program::Command(command),
        _ => return Err(origin.error("an agent has either a `command` or a `component`")),
    };
    if matches!(program, Program::Component(_)) && !agent.pass_env.is_empty() {
        let error = origin
            .key("pass_env")
            .error("a component inherits no variables, so that its trials repeat exactly");
        return Err(error.hint("set the values in `env`"));
    }
    let set = agent.env.keys().map(|name| (name, origin.key("env").key(name)));
    let passed =
        agent.pass_env.iter().enumerate().map(|(index, name)| (name, origin.key("pass_env").key(index)));
    for (name, origin) in set.chain(passed) {
        check_env_name(name, &origin)?;
        if let Some(service) = services.iter().find(|service| service.env.as_ref() == Some(name)) {
            return Err(
                origin.error(format!("`{name}` already holds the URL of the service `{}`", service.name))
            );
        }
    }
    let paths =
        |paths, key| each(paths, &origin.key(key), |path: String, origin| inside_path(&path, &origin));
    Ok(Agent {
        program,
        env: agent.env,
        pass_env: agent.pass_env,
        source: paths(agent.source.unwrap_or_else(|| vec![".".into()]), "source")?,
        editable: paths(agent.editable, "editable")?,
        origin,
    })
}
